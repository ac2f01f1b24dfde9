"""The fused tower against the plain one: results, and what fusing is meant to save."""

from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.nn.towers import (
    CHANNELS,
    FOLDING,
    SMALL,
    assert_close,
    eager_step,
    lively,
    operators_run,
    pyramid,
    step,
    tower,
)
from tests.ops.compare import using_threads
from unihead_ops import use_backend
from unihead_ops.nn import CrossTaskTransformer, DualAxialTransformer, UniHead

OPTIONS = [
    {"num_dat": 2, "num_cit": 2},
    {"num_dat": 0, "num_cit": 0, "num_stems": 0},
    {"num_dat": 0, "num_stems": 2},
    {"deformable": False, "stripe": 3, "cab": False, "num_dat": 2},
    {"cross_task": False},
    {"normalize": False, "locality": "paper"},
    {"locality": None, "final_norm": True, "num_cit": 2},
]


@pytest.mark.parametrize("shapes", [SMALL, FOLDING], ids=["small", "folding"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option_is_the_same_function(options, shapes):
    arguments = tower(**options), pyramid(shapes), "cpu", torch.float64
    assert_close(step(*arguments), eager_step(*arguments), 1e-9)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_levels_of_one_token_in_a_batch_of_one(training):
    model = tower().train(training)
    arguments = model, pyramid([(3, 4), (1, 1), (2, 2), (1, 1)], batch=1), "cpu", torch.float64
    actual = step(*arguments)
    assert_close(actual, eager_step(*arguments), 1e-7)
    assert actual["box_cit.0.locality.batch_norms.2.num_batches_tracked"] == 2 * training


@pytest.mark.parametrize(("shapes", "batch"), [(SMALL, 2), (FOLDING, 1)], ids=["small", "folding"])
def test_float32_on_every_backend(backend, shapes, batch):
    # The interpreter is slow, and the stem and DAT run no kernel that the small case leaves out.
    model = tower(num_stems=0, num_dat=int(shapes is SMALL))
    levels = pyramid(shapes, batch)
    exact = eager_step(model, levels, dtype=torch.float64)
    assert_close(step(model, levels, backend.device), exact, 1e-4)


@pytest.mark.parametrize("shapes", [SMALL[:2], FOLDING], ids=["small", "folding"])
@pytest.mark.parametrize(
    "precision",
    [{"dtype": torch.bfloat16}, {"autocast": torch.bfloat16}, {"autocast": torch.float16}],
    ids=str,
)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_half_precision_is_as_accurate_as_eager(backend, precision, shapes):
    # One draw says little about a parameter of two values, so the squares add up over several.
    squares = defaultdict(float)
    for _ in range(4):
        model, levels = tower(deformable=False), pyramid(shapes)
        exact = eager_step(model, levels, dtype=torch.float64)
        actual = step(model, levels, backend.device, **precision)
        eager = eager_step(model, levels, backend.device, **precision)
        for name, expected in exact.items():
            assert actual[name].dtype == eager[name].dtype, name
            terms = actual[name] - expected, eager[name] - expected, expected
            squares[name] += torch.stack(terms).double().square().view(3, -1).sum(1)
    rounding = torch.finfo(*precision.values()).eps
    for name, sums in squares.items():
        error, eager_error, size = sums.sqrt()
        assert error <= max(2 * eager_error, 4 * rounding * size), name


@pytest.mark.parametrize("spread", [0.0, 0.01])
def test_folding_survives_nearly_equal_tokens(spread):
    """A blank image gives a Gram matrix of rank one, the worst case for the folded lengths."""
    model = tower(num_stems=0, num_dat=0, locality=None)
    colour = torch.randn(1, CHANNELS, 1, 1)
    levels = [colour + spread * level for level in pyramid(FOLDING)]
    assert_close(step(model, levels), eager_step(model, levels, dtype=torch.float64), 1e-3)


def test_folding_is_chosen_by_size():
    model = tower()
    assert "level_outer" in operators_run(model, pyramid(FOLDING))
    assert "level_outer" not in operators_run(model, pyramid(SMALL))
    assert "level_outer" not in operators_run(model, pyramid([(30, 30), (1, 2)]))


def test_one_small_level_takes_the_plain_form_on_a_cpu(monkeypatch):
    monkeypatch.undo()
    model = tower(num_stems=0)
    assert operators_run(model, pyramid([(3, 4)])) == {"dual_axial_attention", "channel_attention"}
    assert "feed_forward" in operators_run(model, pyramid([(3, 4), (2, 2)]))
    assert "feed_forward" in operators_run(model, pyramid([(32, 32)]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DualAxialTransformer, {"stripe": 2}),
        (CrossTaskTransformer, {"final_norm": True}),
        (CrossTaskTransformer, {"cross_task": False}),
    ],
)
def test_blocks_by_themselves(kind, options):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = lively(kind(CHANNELS, **options))

        def forward(self, levels):
            inputs = levels[: 1 if kind is DualAxialTransformer else 2]
            return [self.block(*inputs)], levels

    arguments = Wrapped(), pyramid([(3, 5), (3, 5)]), "cpu", torch.float64
    assert "feed_forward" in operators_run(*arguments[:2])
    assert_close(step(*arguments), eager_step(*arguments), 1e-9)


def test_folding_keeps_its_digits_when_products_may_round():
    """As TF32 would on a GPU, every float32 product here rounds its operands to 11 bits."""

    class RoundingProducts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.bmm.default and args[0].dtype == torch.float32:
                args = [((x.view(torch.int32) + 0x1000) & -0x2000).view(x.dtype) for x in args]
            return operator(*args, **(kwargs or {}))

    model = tower(num_stems=0, num_dat=0, locality=None)
    colour = torch.randn(1, CHANNELS, 1, 1)
    levels = [colour + 0.01 * level for level in pyramid(FOLDING)]
    exact = eager_step(model, levels, dtype=torch.float64)
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        with RoundingProducts():
            assert_close(step(model, levels), exact, 1e-3)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_results_repeat_bit_for_bit(backend):
    model, levels = tower(num_stems=0), pyramid(FOLDING)  # cuDNN does not promise to repeat.
    with using_threads(2):
        first, second = (step(model, levels, backend.device) for _ in range(2))
    assert_close(first, second, 0)


def saved_bytes(model, levels):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(levels)
    return sum(storage.nbytes() for storage in storages.values())


def test_keeps_under_half_of_what_eager_keeps():
    # The plain stem leaves out the eager deformable convolution, which alone keeps very much.
    model = tower(2, 2, deformable=False)
    levels = [level.requires_grad_() for level in pyramid([(32, 40), (16, 20), (8, 10)], batch=1)]
    with use_backend("eager"):
        eager = saved_bytes(model, levels)
    assert saved_bytes(model, levels) < eager / 2


def count_launches(model, levels):
    """The operators that are not views, forward and backward."""
    launched = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
                launched.append(operator)
            return operator(*args, **(kwargs or {}))

    levels = [level.requires_grad_() for level in levels]
    gradients = [torch.ones_like(level) for level in levels] * 2
    with Counter():
        classes, boxes = model(levels)
        torch.autograd.grad(classes + boxes, [*levels, *model.parameters()], gradients)
    return len(launched)


@pytest.mark.parametrize("shape", [(2, 3), (13, 13)], ids=["small", "folding"])
def test_launches_do_not_grow_with_the_levels(shape):
    model = tower(num_stems=0)  # The stem predicts its offsets with one convolution a level.
    assert count_launches(model, pyramid([shape] * 2)) == count_launches(
        model, pyramid([shape] * 5)
    )


def test_a_training_step_may_come_before_an_inference_steps_backward(device_backend):
    tower = UniHead(32, 0, 1, num_stems=0).to(device_backend.device)
    levels = [torch.randn(1, 32, side, side, device=device_backend.device) for side in (3, 2)]
    losses = [tower.eval()(levels)[0][0].square().sum() for _ in range(2)]
    weight = tower.class_cit[0].locality.batch_norms[0].weight
    expected = torch.autograd.grad(losses[0], weight)
    tower.train()(levels)
    torch.testing.assert_close(torch.autograd.grad(losses[1], weight), expected)
