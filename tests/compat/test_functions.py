"""`accelerate` on modules that call a function themselves, and on classes that users register."""

import copy
import sys
import types

import pytest
import torch
import torchvision
from torch import nn

import unihead_ops
from tests.compat import foreign
from tests.compat.checks import (
    assert_same,
    launched_kernels,
    outputs_and_gradients,
    ran_both_passes,
    randomize,
)
from tests.compat.test_accelerate import saved_and_loaded
from unihead_ops.compat._functions.backpropagation import gradients

IMAGES = torch.randn(2, 4, 5, 7, generator=torch.Generator().manual_seed(0))

every_style = pytest.mark.parametrize("style", foreign.STYLES)


def run(model):
    return outputs_and_gradients(lambda: model(IMAGES), model.parameters())


def kernels_of(model):
    with launched_kernels() as kernels:
        model(IMAGES)
    return kernels


@every_style
def test_results_and_layouts_stay(style):
    model = randomize(style())
    expected, keys = run(model), list(model.state_dict())
    unihead_ops.accelerate(model)
    with launched_kernels() as kernels:
        actual = run(model)
    assert ran_both_passes(kernels, foreign.STYLES[style])
    assert_same(actual, expected, tolerance=1e-5)
    assert [x.stride() for x in actual[0]] == [x.stride() for x in expected[0]]
    assert list(model.state_dict()) == keys
    assert isinstance(model, style)


@every_style
def test_no_other_model_changes(style):
    earlier = randomize(style())
    unihead_ops.accelerate(style())
    assert not kernels_of(earlier) + kernels_of(randomize(style()))


@every_style
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_duplicate_stays_accelerated(style, duplicate, recwarn):
    model = unihead_ops.accelerate(randomize(style()))
    twin = duplicate(model)
    assert kernels_of(twin) == kernels_of(model) != []
    unihead_ops.accelerate(twin)
    assert not recwarn


@every_style
def test_it_compiles_whole(style):
    torch.compiler.reset()
    model = randomize(style())
    expected = model(IMAGES)
    compiled = torch.compile(unihead_ops.accelerate(model), backend="eager", fullgraph=True)
    assert kernels_of(compiled)
    torch.testing.assert_close(compiled(IMAGES), expected, atol=1e-4, rtol=1e-4)


def test_every_call_is_reached():
    for style in (foreign.ThroughSuper, foreign.RenamedInAComprehension):
        assert kernels_of(unihead_ops.accelerate(style())).count("deform_conv_forward") == 2


def test_a_call_inside_an_autograd_function():
    model = randomize(foreign.InAnAutogradFunction())
    expected = model(IMAGES)
    unihead_ops.accelerate(model)
    assert kernels_of(model) == ["deform_attn_forward"]
    torch.testing.assert_close(model(IMAGES), expected)


def calling(function):
    class Model(foreign.Attention):
        def forward(self, x):
            return function(*self.arguments(x))

    return randomize(Model())


def test_a_function_from_a_closure():
    assert kernels_of(unihead_ops.accelerate(calling(foreign.ms_deform_attn_core_pytorch)))


def test_the_trial_ignores_the_callers_modes_and_draws_no_random_numbers():
    @foreign.named("ms_deform_attn_core_pytorch")
    def untried(value, shapes, locations, weights):
        return foreign.attend(value, shapes, locations, weights)

    model = calling(untried)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        unihead_ops.accelerate(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert kernels_of(model)


def test_the_trial_does_not_start_autograds_engine(monkeypatch):
    """That would count the GPUs, before a script has set CUDA_VISIBLE_DEVICES or has forked."""
    untried = foreign.named("ms_deform_attn_core_pytorch")(
        lambda v, s, xy, w: foreign.attend(v, s, xy, w)
    )
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", None)
    assert kernels_of(unihead_ops.accelerate(calling(untried)))


def test_the_trials_gradients_are_autograds():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, constant, x):
            ctx.factor = factor
            return factor * x + constant

        @staticmethod
        def backward(ctx, grad):
            return None, None, ctx.factor * grad

    leaves = [x.clone().requires_grad_() for x in (IMAGES, IMAGES[0, 0], IMAGES[1])]
    first, _, third, _ = (leaves[0] * leaves[1].double()).unbind(1)
    output = Scale.apply(3, IMAGES[0, 0], first * third + first).sin_()
    grad = IMAGES[:, 1].double()
    actual = gradients(output, leaves, grad)
    expected = torch.autograd.grad(output, leaves, grad, materialize_grads=True)
    torch.testing.assert_close(actual, list(expected))


@pytest.mark.parametrize("is_mixin_first", [True, False])
def test_a_call_in_a_base_that_is_no_module(is_mixin_first):
    class Convolves:
        def convolve(self, x):
            return torchvision.ops.deform_conv2d(*self.arguments(x))

    bases = Convolves, foreign.Convolution

    class Model(*(bases if is_mixin_first else bases[::-1])):
        def forward(self, x):
            return self.convolve(x)

    model = randomize(Model())
    expected = model(IMAGES)
    assert "deform_conv_forward" in kernels_of(unihead_ops.accelerate(model))
    torch.testing.assert_close(model(IMAGES), expected, atol=1e-4, rtol=1e-4)


def test_two_bases_keep_their_order():
    class First(foreign.Convolution):
        def convolve(self, x):
            return torchvision.ops.deform_conv2d(*self.arguments(x))

        def forward(self, x):
            return -self.convolve(x)

    class Model(First, foreign.ByKeyword):
        pass

    model = randomize(Model())
    expected = model(IMAGES)
    assert kernels_of(unihead_ops.accelerate(model))
    torch.testing.assert_close(model(IMAGES), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:accelerate found nothing")
def test_a_function_with_its_modules_name_is_left(monkeypatch):
    module = types.ModuleType("convolve")
    module.convolve = torchvision.ops.deform_conv2d
    monkeypatch.setitem(sys.modules, "convolve", module)

    class Model(foreign.Convolution):
        def forward(self, x):
            from convolve import convolve

            return convolve(*self.arguments(x))

    model = randomize(Model())
    expected = model(IMAGES)
    with pytest.warns(UserWarning, match="uses 'convolve' for several things"):
        unihead_ops.accelerate(model)
    assert torch.equal(model(IMAGES), expected)


@pytest.mark.filterwarnings("ignore:accelerate found nothing")
@pytest.mark.parametrize(
    "impostor",
    [
        lambda v, s, xy, w: foreign.attend(v, s, xy, w, align_corners=True),
        lambda v, s, xy, w: foreign.attend(v, s, xy, w, padding_mode="border"),
        lambda v, s, xy, w: foreign.attend(v, s, xy.flip(-1), w),
        lambda v, s, xy, w: foreign.attend(v, s, xy, w.softmax(-1)),
        lambda v, s, xy, w: foreign.attend(v, s, xy.detach(), w),
    ],
    ids=["corners", "border", "y first", "softmax inside", "another gradient"],
)
def test_a_function_that_only_has_the_name_is_left(impostor):
    model = calling(foreign.named("ms_deform_attn_core_pytorch")(impostor))
    with pytest.warns(UserWarning, match="alone: on a trial input, its results or gradients"):
        unihead_ops.accelerate(model)
    assert not kernels_of(model)


@pytest.mark.filterwarnings("ignore:accelerate found nothing")
def test_a_name_with_two_meanings_is_left():
    class Model(foreign.Convolution):
        deform_conv2d = True

        def forward(self, x):
            return self.deform_conv2d and torchvision.ops.deform_conv2d(*self.arguments(x))

    with pytest.warns(UserWarning, match="uses 'deform_conv2d' for several things"):
        model = unihead_ops.accelerate(Model())
    assert not kernels_of(model)


@pytest.mark.filterwarnings("ignore:accelerate")
def test_a_variable_that_may_hold_another_module_is_left():
    class Model(foreign.Convolution):
        def forward(self, x, library=None):
            if library is None:
                library = torchvision.ops
            return library.deform_conv2d(*self.arguments(x))

    model = unihead_ops.accelerate(Model())
    assert model(IMAGES, unihead_ops.reference).shape == (2, 6, 5, 7)


@pytest.mark.filterwarnings("ignore:accelerate found nothing")
def test_discrete_sampling_is_left():
    with pytest.warns(UserWarning, match="sampling method is 'discrete'"):
        model = unihead_ops.accelerate(foreign.LevelList("discrete"))
    assert not kernels_of(model)


def test_an_argument_that_was_not_tried_goes_to_the_original():
    original = randomize(foreign.PixelsLast())
    model = unihead_ops.accelerate(copy.deepcopy(original))
    original.mode = model.mode = "nearest"
    assert torch.equal(model(IMAGES), original(IMAGES))


def test_a_bad_call_gets_the_librarys_own_error():
    model = unihead_ops.accelerate(torchvision.ops.DeformConv2d(4, 4, 3))
    with pytest.raises(RuntimeError, match="the shape of the offset"):
        model(IMAGES, torch.zeros(2, 2, 3, 5))


SCALE = 1


def test_a_rerouted_method_sees_later_changes_to_its_globals(monkeypatch):
    class Model(foreign.Convolution):
        def forward(self, x):
            return SCALE * torchvision.ops.deform_conv2d(*self.arguments(x))

    model = unihead_ops.accelerate(randomize(Model()))
    expected = 2 * model(IMAGES)
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert torch.equal(model(IMAGES), expected)


def test_a_registered_class():
    class Mine(nn.Module):
        def forward(self, x):
            return x

    class Derived(Mine):
        def forward(self, x):
            return super().forward(x) + 1

    with pytest.warns(UserWarning, match="nothing to replace"):
        model = unihead_ops.accelerate(nn.Sequential(Mine(), Derived()))
    unihead_ops.compat.register(Mine)(lambda self, x: 10 * x)
    assert unihead_ops.accelerate(model)(1) == 101
    assert Mine()(1) == 1
    with pytest.raises(TypeError, match="expected a subclass of"):
        unihead_ops.compat.register(Mine())
