"""What TorchScript took before a drop-in, it takes after, and saves without our operators."""

import io

import pytest
import torch
import torchvision
from torch import nn

import unihead_ops
from tests import test_export
from tests.compat.checks import float_tensors, launched_kernels, randomize
from tests.compat.test_accelerate import MmcvNet, TransformersNet

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*(deprecated|not supported)"
)


class CallsBoth(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(4, 18, 3, padding=1)
        self.conv = torchvision.ops.DeformConv2d(4, 4, 3, padding=1)

    def forward(self, x):
        offset = self.offset(x)
        x = self.conv(x, offset)
        return torchvision.ops.deform_conv2d(x, offset, self.conv.weight, padding=(1, 1))


def saved_and_loaded(program):
    assert "unihead_ops::" not in str(program.inlined_graph)
    file = io.BytesIO()
    torch.jit.save(program, file)
    file.seek(0)
    return torch.jit.load(file)


def assert_same_results(program, model, inputs):
    for x in inputs:
        actual, expected = float_tensors(program(x)), float_tensors(model(x))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def images(batch=2, height=8, width=12):
    return torch.randn(batch, 4, height, width)


@pytest.mark.usefixtures("_restore_torchvision")
@pytest.mark.parametrize("route", ["accelerate", "install"])
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchvision(route, method):
    # TorchScript remembers each class that it has compiled.
    model = randomize(type("Fresh", (CallsBoth,), {})())
    if route == "accelerate":
        unihead_ops.accelerate(model)
    else:
        unihead_ops.compat.torchvision.install()
    program = torch.jit.script(model) if method == "script" else torch.jit.trace(model, images())
    with launched_kernels() as kernels:
        assert_same_results(saved_and_loaded(program), model, [images(), images(1, 5, 3)])
    assert kernels, "the model itself no longer runs our operator"


@pytest.mark.usefixtures("_restore_torchvision")
def test_the_installed_function_scripts():
    arguments = images(), torch.randn(2, 18, 6, 10), torch.randn(3, 4, 3, 3)
    expected = torchvision.ops.deform_conv2d(*arguments)
    unihead_ops.compat.torchvision.install()
    assert torch.equal(torch.jit.script(torchvision.ops.deform_conv2d)(*arguments), expected)


def test_mmcvs_extension_traces(mmcv_ops):
    """A trace keeps mmcv's autograd functions as Python calls, so it never could be saved."""
    model = randomize(MmcvNet(mmcv_ops)).convs
    assert_same_results(torch.jit.trace(model, images()), model, [images(), images(1, 5, 7)])


def test_accelerated_mmcv_convolutions_trace(mmcv_ops):
    model = unihead_ops.accelerate(randomize(MmcvNet(mmcv_ops)).convs)
    program = saved_and_loaded(torch.jit.trace(model, images()))
    assert_same_results(program, model, [images(), images(1, 5, 7)])


class MmcvAttention(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.attention = ops.MultiScaleDeformableAttention(8, 2, 2, dropout=0, batch_first=True)

    def forward(self, inputs):
        tokens, points, shapes = inputs
        return self.attention(tokens, reference_points=points, spatial_shapes=shapes)


def test_a_trace_of_accelerated_mmcv_attention_reads_its_level_table(mmcv_ops):
    def inputs(*shapes):
        pixels = sum(height * width for height, width in shapes)
        return torch.randn(2, pixels, 8), torch.rand(2, pixels, 2, 2), torch.tensor(shapes)

    model = unihead_ops.accelerate(randomize(MmcvAttention(mmcv_ops)))
    program = saved_and_loaded(torch.jit.trace(model, (inputs((4, 5), (2, 3)),)))
    assert_same_results(program, model, [inputs((5, 4), (3, 2)), inputs((6, 7), (3, 3))])


@pytest.mark.parametrize("name", ["deformable_detr", "d_fine"])
def test_accelerated_transformers_trace(name):
    model = unihead_ops.accelerate(TransformersNet(name)).eval()
    program = torch.jit.trace(model, images(), check_trace=False)
    assert_same_results(saved_and_loaded(program), model, [images()])


@pytest.mark.parametrize("name", ["dcn_v2", "attention_shape_list", "tower"])
def test_our_own_modules_trace(name):
    model = test_export.build(name)
    program = torch.jit.trace(model, test_export.images(), check_trace=False)
    assert_same_results(saved_and_loaded(program), model, test_export.other_images())
