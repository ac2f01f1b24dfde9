"""The deformable convolution of mmdetection 1, as BasicSR and detectron2 copied it.

Its five functions are mmcv's, except that they take their settings by position, and version 1
gives widths first. Its autograd functions refuse CPU tensors, so `bypass_autograd` goes round them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from unihead_ops.compat._imports import Namespace, loaded_modules
from unihead_ops.compat._passes import Window
from unihead_ops.compat.mmcv import _deformable as by_keyword
from unihead_ops.ops.deform_conv.geometry import IntPair, as_pair

_GROUPS = "group", "deformable_group"
_V1 = "kW", "kH", "dW", "dH", "padW", "padH", "dilationW", "dilationH", *_GROUPS
_V2 = *(f"{x}_{axis}" for x in ("kernel", "stride", "pad", "dilation") for axis in "hw"), *_GROUPS


def _by_position(function: Callable[..., None], names: Sequence[str]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        tensors, settings = arguments[: -len(names)], arguments[-len(names) :]
        function(*tensors, **dict(zip(names, settings, strict=True)))

    return call


FUNCTIONS = {
    name: _by_position(getattr(by_keyword, name), settings)
    for name, settings in {
        "deform_conv_forward": (*_V1, "im2col_step"),
        "deform_conv_backward_input": (*_V1, "im2col_step"),
        "deform_conv_backward_parameters": (*_V1, "scale", "im2col_step"),
        "modulated_deform_conv_forward": (*_V2, "with_bias"),
        "modulated_deform_conv_backward": (*_V2, "with_bias"),
    }.items()
}


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    *_groups_and_step: int,
) -> Tensor:
    return by_keyword.convolve(
        input, offset, None, weight, None, _window(stride, padding, dilation)
    )


def modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    *_groups: int,
) -> Tensor:
    return by_keyword.convolve(
        input, offset, mask, weight, bias, _window(stride, padding, dilation)
    )


def _window(stride: IntPair, padding: IntPair, dilation: IntPair) -> Window:
    return (
        as_pair("stride", stride, 1),
        as_pair("padding", padding, 0),
        as_pair("dilation", dilation, 1),
    )


@contextmanager
def bypass_autograd(namespace: Namespace) -> Iterator[None]:
    """For the module that defines the two names, each as an autograd function's `apply`."""
    yield
    for ours in (deform_conv, modulated_deform_conv):
        theirs = namespace.get(ours.__name__)
        if getattr(theirs, "__name__", None) == "apply":
            for _, importer in loaded_modules():
                if importer.get(ours.__name__) is theirs:
                    importer[ours.__name__] = ours
