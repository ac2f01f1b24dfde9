"""Whole mmdetection detectors, against mmcv's PyTorch attention and torchvision's convolution."""

import copy
import sys

import pytest
import torch
import torchvision

import unihead_ops
from tests.compat import mmdet_models as models
from tests.compat.checks import (
    assert_same,
    launched_kernels,
    outputs_and_gradients,
    ran_both_passes,
)

pytestmark = pytest.mark.usefixtures("mmcv_ops")


def torchvision_v1(x, offset, weight, stride, padding, dilation, *_):
    return torchvision.ops.deform_conv2d(x, offset, weight, None, stride, padding, dilation)


def torchvision_v2(x, offset, mask, weight, bias, stride, padding, dilation, *_):
    _, _, height, width = torch.conv2d(x, weight, None, stride, padding, dilation).shape

    def as_mmcv_reads(maps):
        maps = maps.contiguous()
        strides = (maps.stride(0), height * width, width, 1)
        return maps.as_strided((*maps.shape[:2], height, width), strides)

    return torchvision.ops.deform_conv2d(
        x, as_mmcv_reads(offset), weight, bias, stride, padding, dilation, as_mmcv_reads(mask)
    )


def run(model):
    """The neck's features and the losses, with their gradients."""
    batch = models.batch(model)

    def outputs():
        features = model.extract_feat(batch["inputs"])
        return features, model(**batch, mode="loss")

    return outputs_and_gradients(outputs, model.parameters())


@pytest.fixture(scope="module", params=models.MODELS)
def detector(request, mmcv_ops):
    """A detector, the operator that it uses, and its results without any of our kernels."""
    model = models.build(request.param).train()
    with pytest.MonkeyPatch.context() as patch, launched_kernels() as kernels:
        patch.setattr(sys.modules["mmcv.ops.deform_conv"], "deform_conv2d", torchvision_v1)
        modulated = sys.modules["mmcv.ops.modulated_deform_conv"]
        patch.setattr(modulated, "modulated_deform_conv2d", torchvision_v2)
        expected = run(model)
    assert not kernels
    is_transformer = request.param in ("deformable_detr", "dino")
    return model, "deform_attn" if is_transformer else "deform_conv", expected


def test_accelerated(detector):
    model, operator, expected = detector
    with launched_kernels() as kernels:
        actual = run(unihead_ops.accelerate(copy.deepcopy(model)))
    assert ran_both_passes(kernels, operator)
    assert_same(actual, expected, tolerance=1e-3)


def test_through_the_extension(detector, monkeypatch):
    model, operator, expected = detector
    # mmcv's attention module calls its extension for GPU tensors alone; send it these too.
    attention = sys.modules["mmcv.ops.multi_scale_deform_attn"]

    def through_extension(value, shapes, locations, weights):
        starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
        function = attention.MultiScaleDeformableAttnFunction
        return function.apply(value, shapes, starts, locations, weights, 64)

    monkeypatch.setattr(attention, "multi_scale_deformable_attn_pytorch", through_extension)
    with launched_kernels() as kernels:
        actual = run(model)
    assert ran_both_passes(kernels, operator)
    assert_same(actual, expected, tolerance=1e-3)


@torch.no_grad()
def test_predictions_survive_acceleration(detector):
    model = copy.deepcopy(detector[0]).eval()
    before = model(**models.batch(model), mode="predict")
    after = unihead_ops.accelerate(model)(**models.batch(model), mode="predict")
    for ours, theirs in zip(after, before, strict=True):
        assert len(theirs.pred_instances) > 0
        torch.testing.assert_close(ours.pred_instances.scores, theirs.pred_instances.scores)
