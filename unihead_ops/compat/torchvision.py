"""torchvision's deformable convolution, as a module and as a function.

TorchScript gets torchvision's own operator, so that what it saves still loads without Python.
"""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from unihead_ops.compat._layout import row_major
from unihead_ops.compat._mixin import Mixin
from unihead_ops.ops import deform_conv
from unihead_ops.ops.deform_conv.geometry import IntPair


def install() -> None:
    """Make `torchvision.ops.deform_conv2d` run our operator, for the whole process.

    Call it before importing code that says `from torchvision.ops import deform_conv2d`.
    """
    _original()  # While it can still be found.
    for name in ("torchvision.ops", "torchvision.ops.deform_conv"):
        vars(importlib.import_module(name))["deform_conv2d"] = deform_conv2d


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = (1, 1),
    padding: IntPair = (0, 0),
    dilation: IntPair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`unihead_ops.deform_conv2d`, with a contiguous result, as torchvision's function gives."""
    arguments = input, offset, weight, bias, stride, padding, dilation, mask
    # The older ONNX exporter traces too, and does not know torchvision's operator.
    if torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
        return _original()(*arguments)
    return row_major(deform_conv.deform_conv2d(*arguments))


@functools.cache
def _original() -> Callable[..., Tensor]:
    return importlib.import_module("torchvision.ops.deform_conv").deform_conv2d


# `torch.jit.script` compiles what this returns in the function's place.
vars(deform_conv2d)["__prepare_scriptable__"] = _original


class _DeformConv2d(Mixin):
    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


MIXINS: dict[str, type[Mixin]] = {"torchvision.ops.deform_conv.DeformConv2d": _DeformConv2d}
