"""Each stand-in's functions, called as its library calls them, against an independent form."""

import pytest
import torch
import torchvision
from torch.testing import assert_close

import unihead_ops
from tests.compat import foreign
from tests.ops.cases import dcnv3 as dcnv3_case
from tests.ops.cases import deform_conv as conv_case
from tests.ops.compare import assert_same, convert, incoming_gradient, run
from tests.ops.test_dcnv3 import tap_by_tap
from unihead_ops.compat import _buffers, dcnv2, dcnv3, dcnv4

# No two axes are alike, so that no swap goes unseen.
WINDOW = {"stride": (2, 1), "padding": (0, 3), "dilation": (1, 2)}
HEIGHTS_FIRST = 3, 2, 2, 1, 0, 3, 1, 2
WIDTHS_FIRST = 2, 3, 1, 2, 3, 0, 2, 1


def convolution(**options):
    """Input, offset, weight, bias, mask, incoming gradient, and torchvision's results."""
    made = conv_case.make(2, 7, 6, 4, 6, (3, 2), offset_groups=2, **WINDOW, **options)
    expected = run(torchvision.ops.deform_conv2d, convert(made))
    tensors = [made[name] for name in ("input", "offset", "weight", "bias", "mask")]
    return *tensors, incoming_gradient(expected["output"]), expected


def zeros_like(results):
    return {name: torch.zeros_like(result) for name, result in results.items()}


def test_dcnv2():
    input, offset, weight, bias, mask, grad, expected = convolution()
    tensors = input, weight, bias, offset, mask
    output = dcnv2.dcn_v2_forward(*tensors, *HEIGHTS_FIRST, 2)
    gradients = dcnv2.dcn_v2_backward(*tensors, grad, *HEIGHTS_FIRST, 2)
    names = "output", "input", "offset", "mask", "weight", "bias"
    assert_same(dict(zip(names, [output, *gradients], strict=True)), expected)


def test_version_1_by_position():
    input, offset, weight, _, _, grad, expected = convolution(bias=False, mask=False)
    out, none, settings = zeros_like(expected), torch.empty(0), (*WIDTHS_FIRST, 1, 2)
    functions = _buffers.FUNCTIONS
    functions["deform_conv_forward"](input, weight, offset, out["output"], none, none, *settings, 2)
    functions["deform_conv_backward_input"](
        input, offset, grad, out["input"], out["offset"], weight, none, *settings, 2
    )
    functions["deform_conv_backward_parameters"](
        input, offset, grad, out["weight"], none, none, *settings, 1, 2
    )
    assert_same(out, expected)
    direct = _buffers.deform_conv(input, offset, weight, *WINDOW.values(), 1, 2)
    assert_close(direct, expected["output"])


def test_version_2_by_position():
    input, offset, weight, bias, mask, grad, expected = convolution()
    out, none, settings = zeros_like(expected), torch.empty(0), (*HEIGHTS_FIRST, 1, 2, True)
    tensors, functions = (input, weight, bias, none, offset, mask), _buffers.FUNCTIONS
    gradients = [out[name] for name in ("input", "weight", "bias", "offset", "mask")]
    functions["modulated_deform_conv_forward"](*tensors, out["output"], none, *settings)
    functions["modulated_deform_conv_backward"](*tensors, none, *gradients, grad, *settings)
    assert_same(out, expected)
    direct = _buffers.modulated_deform_conv(input, offset, mask, weight, bias, *WINDOW.values())
    assert_close(direct, expected["output"])


@pytest.mark.parametrize("form", ["fused", "eager"])
@pytest.mark.parametrize("remove_center", [(), (1,)], ids=["version 1.0", "version 1.1"])
def test_dcnv3(form, remove_center):
    kernel = (3, 3) if remove_center else (3, 2)
    made = dcnv3_case.make(2, 7, 6, 2, 8, kernel, *WINDOW.values(), 2.0, bool(remove_center))
    expected = run(tap_by_tap, convert(made))
    arguments = made["input"], made["offset"], made["mask"], *kernel, *HEIGHTS_FIRST[2:], 2, 8, 2.0
    grad = incoming_gradient(expected["output"])
    with unihead_ops.use_backend(form), torch.no_grad():
        output = dcnv3.FUNCTIONS["dcnv3_forward"](*arguments, 256, *remove_center)
        gradients = dcnv3.FUNCTIONS["dcnv3_backward"](*arguments, grad, 256, *remove_center)
    assert_same(dict(zip(expected, [output, *gradients], strict=True)), expected)


def test_dcnv4():
    made = dcnv3_case.make(2, 5, 7)
    by_group = [made[name].unflatten(3, (2, -1)) for name in ("offset", "mask")]
    packed = torch.nn.functional.pad(torch.cat(by_group, 4).flatten(3), (0, 2), value=torch.nan)
    output = dcnv4.DCNv4Function.apply(made["input"], packed, 3, 3, *[1] * 6, 2, 16, 1.0, 256, 0)
    assert_close(output, tap_by_tap(**made))


def test_flash_deform_attn():
    value, shapes, locations, logits = foreign.Attention().arguments(torch.randn(2, 4, 5, 7))
    packed = torch.cat([locations.flatten(3), logits.flatten(3)], dim=3)
    output = dcnv4.FlashDeformAttnFunction.apply(value, torch.tensor(shapes), None, packed, 64, 3)
    weights = logits.flatten(3).softmax(3).view_as(logits)
    assert_close(output, foreign.attend(value, shapes, locations, weights))


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("count", [0, 60])
def test_mmcvs_soft_nms(mmcv_ops, method, offset, count):
    torch.manual_seed(0)
    # Far from the origin, as each class's boxes are in `batched_nms`.
    corners = 20 * torch.rand(count, 2) + 5000
    boxes, scores = (
        torch.cat([corners, corners + 4 + 20 * torch.rand(count, 2)], 1),
        torch.rand(count),
    )
    detections, kept = mmcv_ops.soft_nms(boxes, scores, 0.3, 0.5, 0.05, method, offset)

    whole = boxes.double() + torch.tensor([0, 0, offset, offset])
    overlap = torchvision.ops.box_iou(whole, whole).float()
    decay = {
        "naive": (overlap < 0.3).float(),
        "linear": torch.where(overlap < 0.3, 1, 1 - overlap),
        "gaussian": (-overlap.square() / 0.5).exp(),
    }[method].fill_diagonal_(0)
    expected = {}
    while count and scores.max() >= 0.05:
        expected[best := scores.argmax().item()] = scores.max().item()
        scores = scores * decay[best]
    assert kept.tolist() == list(expected)
    assert_close(detections[:, :4], boxes[kept])
    assert_close(detections[:, 4], torch.tensor([*expected.values()]), atol=1e-3, rtol=0)
