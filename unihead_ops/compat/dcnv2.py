"""A stand-in for `_ext`, the DCNv2 extension that CenterNet and FairMOT compile.

Its settings are the kernel's size, stride, padding and dilation, each as h and w, and the number of
offset groups.
"""

from torch import Tensor

from unihead_ops.compat._imports import Extension, provide
from unihead_ops.compat._layout import row_major
from unihead_ops.compat._passes import Window, conv_gradients, conv_output


def install() -> None:
    functions = {x.__name__: x for x in (dcn_v2_forward, dcn_v2_backward)}
    provide(Extension("_ext", functions, has_common_name=True))


def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *settings: int
) -> Tensor:
    return row_major(conv_output(input, offset, mask, weight, bias, _window(*settings)))


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    _bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    *settings: int,
) -> list[Tensor]:
    """The gradients for `input`, `offset`, `mask`, `weight` and `bias`."""
    window = _window(*settings)
    gradients = conv_gradients(grad_output, input, offset, mask, weight, window, [True] * 4)
    return [*gradients, grad_output.sum((0, 2, 3))]


def _window(*settings: int) -> Window:
    _, _, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, _ = settings
    return (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
