"""What TorchScript took before a drop-in, it takes after, and saves without our operators."""

import io

import pytest
import torch
import torchvision
from torch import nn

import unihead_ops
from tests.compat.checks import float_tensors, launched_kernels, randomize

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
