"""mmcv's operators one by one, on the stand-in extension and after `accelerate`."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
import torchvision

import unihead_ops
from tests.compat.checks import assert_same, launched_kernels, outputs_and_gradients, randomize

GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}


@pytest.fixture(params=["extension", "accelerated"])
def prepare(request):
    return unihead_ops.accelerate if request.param == "accelerated" else lambda module: module


@pytest.fixture(params=["fused", "eager"])
def _form(request):
    with unihead_ops.use_backend(request.param):
        yield


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.usefixtures("_form")
@pytest.mark.parametrize("kind", ["v1", "v2", "v2 with bias"])
def test_convolution_matches_torchvision(mmcv_ops, prepare, kind):
    module = mmcv_ops.DeformConv2d if kind == "v1" else mmcv_ops.ModulatedDeformConv2d
    conv = module(4, 6, (3, 2), groups=2, deform_groups=2, bias="bias" in kind, **GEOMETRY)
    conv = prepare(conv)
    x, offset = leaf(3, 4, 7, 5), leaf(3, 24, 4, 7)
    masks = [] if kind == "v1" else [leaf(3, 12, 4, 7)]
    bias = getattr(conv, "bias", None)
    if bias is not None:
        torch.nn.init.normal_(bias)
    leaves = [x, offset, *masks, *conv.parameters()]

    def with_torchvision():
        return torchvision.ops.deform_conv2d(
            x, offset, conv.weight, bias, *GEOMETRY.values(), *masks
        )

    actual = outputs_and_gradients(lambda: conv(x, offset, *masks), leaves)
    assert_same(actual, outputs_and_gradients(with_torchvision, leaves), tolerance=1e-5)


def test_convolution_on_a_map_smaller_than_its_kernel(mmcv_ops, prepare):
    conv = prepare(mmcv_ops.DeformConv2d(4, 4, 3, padding=1))
    x, offset = torch.randn(1, 4, 1, 2), torch.randn(1, 18, 1, 2)
    expected = torchvision.ops.deform_conv2d(x, offset, conv.weight, padding=1)
    torch.testing.assert_close(conv(x, offset), expected)


def test_oversized_offsets_are_read_as_a_flat_prefix(mmcv_ops, prepare):
    conv = prepare(mmcv_ops.ModulatedDeformConv2d(2, 2, 3, padding=1, bias=False))
    x, offset, mask = leaf(2, 2, 3, 4), leaf(2, 18, 3, 4), leaf(2, 9, 3, 4)

    def embedded(maps):
        large = torch.full((2, maps.shape[1] * 6 * 8), torch.nan)
        large[:, : maps[0].numel()] = maps.flatten(1)
        return large.view(2, -1, 6, 8)

    leaves = [x, offset, mask]
    actual = outputs_and_gradients(lambda: conv(x, embedded(offset), embedded(mask)), leaves)
    assert_same(actual, outputs_and_gradients(lambda: conv(*leaves), leaves), tolerance=1e-6)
    with pytest.raises(ValueError, match="offset"):
        unihead_ops.deform_conv2d(x, embedded(offset), conv.weight, padding=1)


def test_undersized_offsets_are_refused(mmcv_ops, prepare):
    conv = prepare(mmcv_ops.ModulatedDeformConv2d(2, 2, 3, padding=1))
    with pytest.raises(ValueError, match=r"offset has shape \(1, 18, 3, 3\)"):
        conv(torch.ones(1, 2, 4, 4), torch.ones(1, 18, 3, 3), torch.ones(1, 9, 4, 4))


@pytest.mark.parametrize("coordinates", [2, 4])
@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_module_matches_its_pytorch_path(mmcv_ops, batch_first, coordinates):
    original = mmcv_ops.MultiScaleDeformableAttention(
        16, 2, num_levels=2, num_points=3, batch_first=batch_first, value_proj_ratio=0.5
    )
    accelerated = unihead_ops.accelerate(copy.deepcopy(randomize(original)))

    def tokens(count):
        return leaf(2, count, 16) if batch_first else leaf(count, 2, 16)

    inputs = {
        "query": tokens(5),
        "value": tokens(26),
        "identity": tokens(5),
        "query_pos": tokens(5),
        "key_padding_mask": torch.rand(2, 26) < 0.2,
        "reference_points": torch.rand(2, 5, 2, coordinates, requires_grad=True),
        "spatial_shapes": torch.tensor([[4, 5], [2, 3]]),
        "level_start_index": torch.tensor([0, 20]),
    }

    def run(module):
        leaves = [*inputs.values(), *module.parameters()]
        return outputs_and_gradients(lambda: module(**inputs), leaves)

    with launched_kernels() as kernels:
        assert_same(run(accelerated), run(original), tolerance=1e-5)
    assert kernels
    assert accelerated(**inputs).stride() == original(**inputs).stride()


@pytest.mark.parametrize(("offset", "kept"), [(0, [2, 0, 1]), (1, [2, 0])])
def test_nms(mmcv_ops, offset, kept):
    # The first two overlap by 1/3, or by 1/2 when a box includes its last row and column.
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 12, 12]])
    _, indices = mmcv_ops.nms(boxes, torch.tensor([0.8, 0.7, 0.9]), 0.4, offset=offset)
    assert indices.tolist() == kept


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(mmcv_ops, aligned):
    x = leaf(2, 3, 8, 9)
    rois = torch.tensor([[1, 1.5, 2, 12, 9], [0, 0, 3, 7, 15.5]])

    def run(use_torchvision):
        pool = mmcv_ops.RoIAlign((2, 3), 0.5, 2, aligned=aligned, use_torchvision=use_torchvision)
        return outputs_and_gradients(lambda: pool(x, rois), [x])

    assert_same(run(False), run(True), tolerance=1e-6)


@pytest.mark.parametrize("class_weights", [None, torch.tensor([0.5, 2.0, 3.0])])
def test_focal_loss(mmcv_ops, class_weights):
    logits, labels = leaf(4, 3), torch.tensor([0, 3, 2, 1])  # 3 is the background.

    def by_definition():
        p = logits.sigmoid()
        positive = -0.3 * (1 - p) ** 1.5 * p.log()
        negative = -0.7 * p**1.5 * (1 - p).log()
        loss = torch.where(labels[:, None] == torch.arange(3), positive, negative)
        return loss if class_weights is None else loss * torch.tensor([[0.5], [1], [3], [2]])

    def with_mmcv():
        return mmcv_ops.sigmoid_focal_loss(logits, labels, 1.5, 0.3, class_weights, "none")

    expected = outputs_and_gradients(by_definition, [logits])
    assert_same(outputs_and_gradients(with_mmcv, [logits]), expected, tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_loss_of_confident_logits(mmcv_ops, gamma, dtype):
    logits = torch.tensor([-1000, -120, -17.5, -6.5, 6.5, 17.5, 120, 1000], dtype=dtype)
    logits = logits.repeat(2)[:, None].requires_grad_()
    labels = torch.tensor([0] * 8 + [1] * 8)  # 1 is the background.
    loss = mmcv_ops.sigmoid_focal_loss(logits, labels, gamma, 0.25, None, "none")
    loss.sum().backward()

    sign, weight = (torch.where(labels[:, None] == 0, *pair) for pair in [(1, -1), (0.25, 0.75)])
    margins = sign * logits.detach().double()
    hit, miss, log_hit = margins.sigmoid(), (-margins).sigmoid(), F.logsigmoid(margins)
    gradient = sign * weight * miss**gamma * (gamma * hit * log_hit - miss)
    torch.testing.assert_close(loss, (-weight * miss**gamma * log_hit).to(dtype))
    torch.testing.assert_close(logits.grad, gradient.to(dtype))


@pytest.mark.usefixtures("mmcv_ops")
def test_collect_env(monkeypatch):
    from mmcv.utils import env

    monkeypatch.setattr(env, "mmengine_collect_env", dict)  # Which only runs the compilers.
    report = env.collect_env()
    assert "unihead_ops" in report["MMCV Compiler"]
    assert "unihead_ops" in report["MMCV CUDA Compiler"]


@pytest.mark.usefixtures("mmcv_ops")
def test_the_backward_pass_refuses_a_gradient_of_another_shape():
    x, offset, weight = torch.randn(1, 4, 5, 5), torch.randn(1, 18, 3, 3), torch.randn(6, 4, 3, 3)
    window = {"dH": 1, "dW": 1, "padH": 0, "padW": 0, "dilationH": 1, "dilationW": 1}
    with pytest.raises(ValueError, match=r"grad_output .* expected \(1, 6, 3, 3\)"):
        sys.modules["mmcv._ext"].deform_conv_backward_input(
            x, offset, torch.randn(1, 5, 3, 3), x.clone(), offset.clone(), weight, **window
        )


def test_other_operators_say_that_they_are_missing(mmcv_ops):
    with pytest.raises(NotImplementedError, match=r"nms_match.*compiled mmcv"):
        mmcv_ops.nms_match(torch.ones(1, 5), 0.5)
    with pytest.raises(NotImplementedError, match="max"):
        mmcv_ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.zeros(1, 5))


@pytest.mark.usefixtures("mmcv_ops")
def test_mmengine_sees_the_extension():
    from mmengine.utils.dl_utils import mmcv_full_available

    extension = sys.modules["mmcv._ext"]
    unihead_ops.compat.mmcv.install()
    assert sys.modules["mmcv._ext"] is extension
    assert mmcv_full_available()


def test_a_compiled_extension_keeps_its_other_operators(monkeypatch):
    compiled = types.ModuleType("mmcv._ext")
    compiled.nms = compiled.deform_conv_forward = theirs = object()
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    unihead_ops.compat.mmcv.install()
    assert compiled.nms is theirs
    assert compiled.deform_conv_forward is not theirs
