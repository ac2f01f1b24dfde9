import copy
from contextlib import ExitStack

import pytest
import torch

import unihead_ops
from tests.compat import transformers_models as models
from tests.compat.checks import (
    assert_same,
    float_tensors,
    launched_kernels,
    outputs_and_gradients,
    ran_both_passes,
)


def run(model, inputs):
    return outputs_and_gradients(lambda: model(**inputs), model.parameters())


@pytest.mark.parametrize("name", models.MODELS)
def test_outputs_and_gradients_match_the_library(name):
    # In float32, rounding noise is all that the gradient of a key's bias holds.
    original = models.build(name).double()
    accelerated = unihead_ops.accelerate(copy.deepcopy(original))
    inputs = models.inputs_for(name, torch.float64) | {"output_attentions": True}

    with launched_kernels() as kernels:
        expected = run(original, inputs)
    assert not kernels
    with launched_kernels() as kernels, pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.nn.functional, "grid_sample")
        actual = run(accelerated, inputs)
    assert ran_both_passes(kernels, "deform_attn")
    assert_same(actual, expected, tolerance=1e-6)


@torch.no_grad()
@pytest.mark.parametrize("name", models.MODELS)
def test_float32_outputs_match_the_library(name):
    model, inputs = models.build(name), models.inputs_for(name)
    expected = float_tensors(model(**inputs))
    actual = float_tensors(unihead_ops.accelerate(model)(**inputs))
    assert_same([actual], [expected], tolerance=1e-4)


@pytest.mark.parametrize("name", ["deformable_detr", "d_fine"])
def test_autocast_keeps_the_types_and_roughly_the_values(name):
    original = models.build(name)
    accelerated = unihead_ops.accelerate(copy.deepcopy(original))
    inputs = models.inputs_for(name)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected, actual = original(**inputs).logits, accelerated(**inputs).logits
    assert actual.dtype == expected.dtype
    assert (actual - expected).norm() < 0.05 * expected.norm()


def hook_each(samplers, hook):
    return [sampler.register_forward_hook(hook) for sampler in samplers]


def hook_all_modules(samplers, hook):
    def on_samplers(module, *rest):
        return hook(module, *rest) if module in samplers else None

    return [torch.nn.modules.module.register_module_forward_hook(on_samplers)]


@torch.no_grad()
@pytest.mark.parametrize("register", [hook_each, hook_all_modules])
@pytest.mark.parametrize("name", ["deformable_detr", "grounding_dino"])
def test_a_hook_on_the_inner_sampler_fires(name, register):
    original, inputs = models.build(name).double(), models.inputs_for(name, torch.float64)

    def seen_and_returned(model):
        seen = []

        def double(_sampler, arguments, output):
            seen.append(arguments[4])  # The locations, which people plot.
            return 2 * output

        samplers = [
            x for x in model.modules() if type(x).__name__ == "MultiScaleDeformableAttention"
        ]
        with ExitStack() as hooks:
            for handle in register(samplers, double):
                hooks.enter_context(handle)
            return seen, float_tensors(model(**inputs))

    expected = seen_and_returned(original)
    with launched_kernels() as kernels:
        actual = seen_and_returned(unihead_ops.accelerate(original))
    assert_same(actual, expected, tolerance=1e-6)
    assert kernels.count("deform_attn_forward") == len(expected[0])


@pytest.mark.parametrize("family", ["RTDetrV2", "DFine"])
def test_nearest_pixel_sampling_is_left_alone(family):
    model = models.real_time_detr(family, decoder_method="discrete")
    classes = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="left .* alone.*discrete|found nothing") as caught:
        unihead_ops.accelerate(model)
    assert "discrete" in str(caught[0].message)
    assert [type(module) for module in model.modules()] == classes


def test_saved_model_is_an_ordinary_transformers_checkpoint(tmp_path):
    model = unihead_ops.accelerate(models.build("deformable_detr"))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    inputs = models.inputs_for("deformable_detr")
    with torch.no_grad():
        torch.testing.assert_close(
            loaded(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0
        )
