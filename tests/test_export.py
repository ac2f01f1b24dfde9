"""Exports at one batch and image size, and compares with our own results at others."""

import onnx
import onnxruntime
import pytest
import torch
from packaging.version import Version
from torch import nn

import unihead_ops
from tests.compat.checks import float_tensors, randomize
from unihead_ops._core.operator import REGISTRY

FREE = torch.export.Dim.DYNAMIC
FREE_SIZES = ({0: FREE, 2: FREE, 3: FREE},)
CHANNELS = 32


class Convolution(nn.Module):
    def __init__(self, *, mask, bias):
        super().__init__()
        window = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        self.conv = unihead_ops.nn.DeformConv2d(CHANNELS, 8, groups=2, bias=bias, **window)
        self.offset = nn.Conv2d(CHANNELS, 4 * 12, **window)
        self.mask = nn.Conv2d(CHANNELS, 4 * 6, **window) if mask else None

    def forward(self, x):
        return self.conv(x, self.offset(x), self.mask(x).sigmoid() if self.mask else None)


class DeformableAttention(nn.Module):
    def __init__(self, shapes_as):
        super().__init__()
        self.shapes_as = shapes_as
        self.attention = unihead_ops.nn.MSDeformAttn(CHANNELS, n_levels=2, n_heads=2, n_points=3)

    def forward(self, x):
        levels = pyramid(x)
        tokens = torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2)
        shapes = self.shapes_as([list(level.shape[2:]) for level in levels])
        reference = tokens[:, :, :4].sigmoid().unflatten(2, (2, 2))
        return self.attention(tokens, reference, tokens, shapes, None)


class DCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.v3 = unihead_ops.nn.DCNv3(CHANNELS, group=2, offset_scale=1.5, remove_center=True)
        self.v4 = unihead_ops.nn.DCNv4(CHANNELS, group=2, center_feature_scale=True)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        return self.v3(x), self.v4(x.flatten(1, 2), x.shape[1:3])


class DualAxialAttention(nn.Module):
    def __init__(self, stripe):
        super().__init__()
        self.stripe = stripe
        self.projection = nn.Linear(CHANNELS, 5 * 8)
        self.cab_weight = nn.Parameter(torch.randn(2, 8, 3, 3))
        self.cab_bias = nn.Parameter(torch.randn(2, 8))

    def forward(self, x):
        qkv = self.projection(x.permute(0, 2, 3, 1)).unflatten(3, (5, 2, 4))
        q, k, v = qkv[:, :, :, :2], qkv[:, :, :, 2:4], qkv[:, :, :, 4]
        return unihead_ops.dual_axial_attention(
            q, k, v, stripe=self.stripe, cab_weight=self.cab_weight, cab_bias=self.cab_bias
        )


class ChannelAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(CHANNELS, 3 * 8)
        self.temperature = nn.Parameter(torch.tensor([2.0, 5.0]))

    def forward(self, x):
        qkv = self.projection(x.flatten(2).transpose(1, 2)).unflatten(2, (3, 2, 4))
        return unihead_ops.channel_attention(*qkv.unbind(2), self.temperature)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = unihead_ops.nn.UniHead(CHANNELS, num_dat=1, num_cit=1)

    def forward(self, x):
        return self.tower(pyramid(x))


def pyramid(x):
    # Not pooling, which in torch 2.11 fixes whether a size is odd or even.
    blur = x.new_full((CHANNELS, 1, 3, 3), 1 / 3)
    return [x, torch.conv2d(x, blur, stride=2, padding=1, groups=CHANNELS)]


# Each model, and the ONNX node that does its work.
MODELS = {
    "dcn_v1": (lambda: Convolution(mask=False, bias=True), "DeformConv"),
    "dcn_v2": (lambda: Convolution(mask=True, bias=False), "DeformConv"),
    "dcn_v3_v4": (DCN, "GridSample"),
    "attention_shape_list": (lambda: DeformableAttention(list), "GridSample"),
    "attention_shape_tensor": (lambda: DeformableAttention(torch.tensor), "GridSample"),
    "dual_axial": (lambda: DualAxialAttention(stripe=1), "Softmax"),
    "dual_axial_stripes": (lambda: DualAxialAttention(stripe=3), "Softmax"),
    "channel": (ChannelAttention, "Softmax"),
    "tower": (Tower, "DeformConv"),
}


def build(name):
    torch.manual_seed(0)
    return randomize(MODELS[name][0]()).eval().requires_grad_(False)


def images(batch=2, height=9, width=14):
    return torch.randn(batch, CHANNELS, height, width)


def other_images():
    return [images(1, 13, 6), images(3, 8, 19)]


def assert_runtime_agrees(path, model, inputs):
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    is_old = Version(onnxruntime.__version__) < Version("1.25")
    if is_old and any(node.op_type == "DeformConv" for node in graph.node):
        pytest.skip("ONNX Runtime has DeformConv from 1.25")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    for x in inputs:
        outputs = session.run(None, {graph.input[0].name: x.numpy()})
        expected = float_tensors(model(x))
        torch.testing.assert_close([*map(torch.tensor, outputs)], expected, atol=1e-4, rtol=1e-4)
    return {node.op_type for node in graph.node}


@pytest.mark.parametrize("name", MODELS)
def test_onnx(name, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    torch.onnx.export(model, (images(),), path, dynamic_shapes=FREE_SIZES, verbose=False)
    inputs = [*other_images(), images(1, 1, 2)]
    assert MODELS[name][1] in assert_runtime_agrees(path, model, inputs)


@pytest.mark.parametrize(
    ("name", "opset", "as_program"),
    [("dcn_v2", 18, False), ("dcn_v1", 17, True), ("dcn_v1", 19, False)],
)
def test_an_opset_gets_only_the_nodes_that_it_has(name, opset, as_program, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    arguments = {"args": (images(),), "dynamic_shapes": FREE_SIZES}
    source = torch.export.export(model, **arguments) if as_program else model
    torch.onnx.export(source, f=path, opset_version=opset, verbose=False, **arguments)
    assert ("DeformConv" in assert_runtime_agrees(path, model, other_images())) == (opset >= 19)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", ["dcn_v2", "dcn_v3_v4", "attention_shape_list", "dual_axial", "channel"]
)
def test_onnx_by_the_older_exporter(name, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    torch.onnx.export(model, (images(),), path, dynamo=False)
    assert_runtime_agrees(path, model, [images()])


@pytest.mark.parametrize("name", MODELS)
def test_torch_export_keeps_the_kernels_and_converts_to_onnx(name, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    program = torch.export.export(model, (images(),), dynamic_shapes=FREE_SIZES)
    assert any(str(node.target).startswith("unihead_ops.") for node in program.graph.nodes)
    for x in other_images():
        torch.testing.assert_close(program.module()(x), model(x))

    torch.onnx.export(program, f=path, verbose=False)
    assert MODELS[name][1] in assert_runtime_agrees(path, model, other_images())


def test_every_operator_has_an_onnx_form():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    ours = {name for namespace, _, name in names if namespace == "unihead_ops"}
    assert {name for name in ours if not name.endswith("_backward")} == set(REGISTRY)
