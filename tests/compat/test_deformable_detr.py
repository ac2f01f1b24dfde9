"""The stand-in for Deformable DETR's extension, against the `grid_sample` form that mmcv ships."""

import sys

import pytest
import torch

import unihead_ops
from tests.compat.checks import launched_kernels, ran_both_passes


@pytest.fixture
def extension():
    unihead_ops.compat.deformable_detr.install()
    import MultiScaleDeformableAttention

    yield MultiScaleDeformableAttention
    del sys.modules["MultiScaleDeformableAttention"]


@pytest.mark.parametrize("form", ["fused", "eager"])
def test_forward_and_backward(extension, mmcv_ops, form):
    torch.manual_seed(0)
    shapes, starts = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    value = torch.randn(3, 26, 2, 8, requires_grad=True)
    locations = torch.rand(3, 5, 2, 2, 3, 2, requires_grad=True)
    weights = torch.rand(3, 5, 2, 2, 3, requires_grad=True)
    grad_output = torch.randn(3, 5, 16)
    oracle = mmcv_ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch
    expected = oracle(value, shapes, locations, weights)

    # As in an autograd.Function, and with a step that does not divide the batch.
    arguments = (value, shapes, starts, locations, weights)
    with torch.no_grad(), unihead_ops.use_backend(form), launched_kernels() as kernels:
        output = extension.ms_deform_attn_forward(*arguments, 2)
        gradients = extension.ms_deform_attn_backward(*arguments, grad_output, 2)

    assert ran_both_passes(kernels, "deform_attn") == (form == "fused")
    assert all(tensor.is_contiguous() for tensor in (output, *gradients))
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected, [value, locations, weights], grad_output)
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"grad_output": torch.randn(1, 4, 16)}, r"grad_output .* expected \(1, 5, 16\)"),
        ({"attention_weights": torch.rand(1, 4, 2, 1, 3)}, "attention_weights has shape"),
        ({"spatial_shapes": torch.tensor([[2, 5], [2, 5]])}, "level_start_index has shape"),
    ],
)
def test_the_backward_pass_checks_its_arguments(extension, wrong, message):
    arguments = {
        "value": torch.randn(1, 20, 2, 8),
        "spatial_shapes": torch.tensor([[4, 5]]),
        "level_start_index": torch.tensor([0]),
        "sampling_locations": torch.rand(1, 5, 2, 1, 3, 2),
        "attention_weights": torch.rand(1, 5, 2, 1, 3),
        "grad_output": torch.randn(1, 5, 16),
    }
    with pytest.raises(ValueError, match=message):
        extension.ms_deform_attn_backward(**arguments | wrong)
