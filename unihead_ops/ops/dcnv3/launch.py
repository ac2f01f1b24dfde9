"""Launches DCNv3 as one level of deformable attention, on either device.

Output pixels are the queries, groups the heads and taps the samples. The kernel places each sample
from the window and the offset: see csrc/deform_attn/window.h.
"""

from typing import Any

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops.ops.dcnv3.call import BackwardCall, Call, count_taps
from unihead_ops.ops.deform_attn import call as attention
from unihead_ops.ops.deform_attn import cpu, cuda


def forward(backend: Backend, call: Call) -> Tensor:
    launch = cuda.forward if backend.is_gpu else cpu.forward
    output = launch(backend, _as_attention(call), "dcnv3_forward", **_window(call))
    return _unflattened(output, (*call.mask.shape[:3], call.input.shape[3]))


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    launch = cuda.backward if backend.is_gpu else cpu.backward
    whole = attention.BackwardCall(call.grad_output.flatten(1, 2), *_as_attention(call), call.needs)
    gradients = launch(backend, whole, "dcnv3_backward", **_window(call))
    inputs = [x for x, is_needed in zip(call[1:4], call.needs, strict=True) if is_needed]
    return [_unflattened(gradient, x.shape) for gradient, x in zip(gradients, inputs, strict=True)]


def _unflattened(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Autograd refuses in-place changes to a function's result while it is known to be a view."""
    return result.view(shape).detach()


def _as_attention(call: Call | BackwardCall) -> attention.Call:
    batch, height, width, channels = call.input.shape
    _, rows, columns, entries = call.mask.shape
    taps = count_taps(call)
    groups = entries // taps
    return attention.Call(
        value=call.input.reshape(batch, height * width, groups, channels // groups),
        locations=call.offset.reshape(batch, rows * columns, groups, taps, 2),
        weights=call.mask.reshape(batch, rows * columns, groups, taps),
        reference=None,
        shapes=None,
        starts=None,
        sizes=[height, width],
        points=[taps],
    )


def _window(call: Call | BackwardCall) -> dict[str, Any]:
    return {
        "kernel_h": call.kernel_size[0],
        "kernel_w": call.kernel_size[1],
        "stride_h": call.stride[0],
        "stride_w": call.stride[1],
        "padding_h": call.padding[0],
        "padding_w": call.padding[1],
        "dilation_h": call.dilation[0],
        "dilation_w": call.dilation[1],
        "output_width": call.mask.shape[2],
        "offset_scale": call.offset_scale,
        "remove_center": call.remove_center,
    }
