"""DCNv3's sampling in plain PyTorch."""

import torch
from torch import Tensor

from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.dcnv3.call import Call, as_call, count_taps
from unihead_ops.ops.deform_attn.reference import attend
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
    """The eager form of `unihead_ops.dcnv3`: one `grid_sample`."""
    window = kernel_size, stride, padding, dilation, offset_scale, remove_center
    return sample(as_call(input, offset, mask, *window))


def sample(call: Call) -> Tensor:
    batch, height, width, channels = call.input.shape
    _, rows, columns, entries = call.mask.shape
    taps = count_taps(call)
    groups = entries // taps
    offset = call.offset.to(wide_type(call.input)).reshape(batch, rows, columns, groups, taps, 2)
    x = _locations(call, offset[..., 0], axis=1)
    y = _locations(call, offset[..., 1], axis=0)
    output = attend(
        call.input.reshape(batch, height * width, groups, channels // groups),
        [(height, width)],
        torch.stack([x, y], dim=-1).flatten(1, 2),
        call.mask.reshape(batch, rows * columns, groups, taps),
        [taps],
    )
    return output.reshape(batch, rows, columns, channels)


def _locations(call: Call, offset: Tensor, axis: int) -> Tensor:
    """From `(B, H_out, W_out, G, K)` offsets along one axis, with the map spanning 0 to 1."""
    kernel_h, kernel_w = call.kernel_size
    taps = [(j, i) for i in range(kernel_w) for j in range(kernel_h)]
    if call.remove_center:
        del taps[len(taps) // 2]
    dilation = call.dilation[axis]
    half = dilation * (call.kernel_size[axis] - 1) // 2
    reaches = offset.new_tensor([tap[axis] * dilation - half for tap in taps])
    outputs = torch.arange(offset.shape[1 + axis], device=offset.device)
    centres = outputs * call.stride[axis] + (half - call.padding[axis])
    positions = centres.view(-1, *[1] * (3 - axis)) + (reaches + offset) * call.offset_scale
    return (positions + 0.5) / call.input.shape[1 + axis]
