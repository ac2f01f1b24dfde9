"""The public function, and the operator that carries it out."""

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.tensors import autocast
from unihead_ops.ops.dcnv3.call import BackwardCall, Call, as_call, check, count_taps, outputs
from unihead_ops.ops.dcnv3.reference import sample
from unihead_ops.ops.deform_conv.geometry import IntPair


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: IntPair = 3,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """The sampling step of DCNv3 and DCNv4: each group's weighted sum of K bilinear samples.

    Args:
        input: `(B, H, W, C)`, in G groups of `C / G` channels.
        offset: `(B, H_out, W_out, G·K·2)`, as `(dx, dy)` in pixels. Taps run with x outermost.
        mask: `(B, H_out, W_out, G·K)`. It is used as it is, with no softmax.
        kernel_size: A number or `(h, w)`, as `stride`, `padding` and `dilation` are.
        offset_scale: Scales each tap's distance from the window's centre, offset included.
        remove_center: Drops the middle tap of an odd, square kernel.

    Returns:
        `(B, H_out, W_out, C)`, in the type of `input`.
    """
    window = kernel_size, stride, padding, dilation, offset_scale, remove_center
    return OPERATOR(as_call(autocast(input), offset, mask, *window))


def _example(draw: Draw) -> Call:
    """A layer of InternImage, with groups of 16 channels, on the pyramid's first level."""
    pixels, entries = (draw.batch, *draw.sizes[:2]), 9 * (draw.channels // 16)
    input = draw.batched(draw.normal(*pixels, draw.channels), draw.dtype)
    offset = draw.batched(draw.between_pixels(*pixels, 2 * entries))
    mask = draw.batched(draw.normal(*pixels, entries).sigmoid())
    return as_call(input, offset, mask, 3, 1, 1, 1, 1.0, False)


def _flops(call: Call | BackwardCall) -> int:
    """A multiply-add for each channel of each of a tap's four corners."""
    batch, rows, columns, _ = call.mask.shape
    return 2 * 4 * count_taps(call) * batch * rows * columns * call.input.shape[3]


OPERATOR = Operator(
    name="dcnv3",
    package=__package__,
    arguments=Call,
    check=check,
    outputs=outputs,
    reference=sample,
    examples=[_example],
    flops=_flops,
    implementations=[Kernels("cpu", module="launch"), Kernels("cuda", module="launch")],
    is_empty=lambda call: call.input.numel() == 0,
    backward=Backward(
        arguments=BackwardCall,
        gradients=("input", "offset", "mask"),
        flops=lambda call: _flops(call) * (call.needs[0] + any(call.needs[1:])),
    ),
)
