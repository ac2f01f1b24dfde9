"""Prepares the tensors for the CPU kernels, and launches them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer, new_gradients, new_result
from unihead_ops._core.levels import level_shapes
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import MaybeTensor, cast, dense, wide_type
from unihead_ops.ops.deform_conv.call import (
    BackwardCall,
    Call,
    as_given,
    as_tokens,
    on_tokens,
    outputs,
)
from unihead_ops.ops.deform_conv.geometry import Geometry

_TILE_PIXELS = 96  # Also kTilePixels in csrc/deform_conv/cpu_tile.h.
_TILES_PER_PART = 4  # Fewer would not repay a task's own weights and sums.


def forward(backend: Backend, call: Call) -> Tensor:
    output, tokens = outputs(call, _allocator(call)), on_tokens(call)
    real, target = wide_type(output), as_tokens(call, output)
    stored = _stored_type(output, real)
    written = target if stored == output.dtype else torch.empty_like(target, dtype=stored)
    fields = _fields(backend, tokens, Geometry.of(tokens), widest_plane=128)
    backend.launch("deform_conv_forward", **fields, bias=dense(call.bias, real), output=written)
    if written is not target:
        target.copy_(written)
    return output


def backward(backend: Backend, given: BackwardCall) -> list[Tensor]:
    call = on_tokens(given)
    input, weight, geometry = call.input, call.weight, Geometry.of(call)
    real, (batch, pixels, offsets) = wide_type(input), call.offset.shape
    tiles = batch * -(-pixels // _TILE_PIXELS)
    most_parts = -(-tiles // _TILES_PER_PART)
    # Wide planes share their positions, and narrow ones make more tasks.
    wanted = backend.threads / most_parts
    widest = next((width for width in (64, 32) if input.shape[2] / width >= wanted), 16)
    fields = _fields(backend, call, geometry, widest)
    planes = fields["planes"]
    parts = backend.parts_for(planes.shape[1], most_parts)

    def sums(is_needed: bool, *shape: int) -> Tensor | None:
        return new_buffer(planes, shape) if is_needed else None

    needs_input, needs_offset, needs_mask, needs_weight = call.needs
    grad_input = new_gradients(
        [input], [needs_input], _stored_type(input, real), _allocator(given)
    )[0]
    grad_offset, grad_mask, grad_weight = new_gradients(
        (call.offset, call.mask, weight), call.needs[1:], real
    )
    slopes = planes.shape[1] // geometry.offset_groups, offsets * 3 // 2, min(pixels, _TILE_PIXELS)
    group_outputs = len(weight) // geometry.groups
    backend.launch(
        "deform_conv_backward",
        **fields,
        grad_output=_readable(call.grad_output, real),
        grad_input=grad_input,
        grad_offset=grad_offset,
        grad_mask=grad_mask,
        grad_weight=grad_weight,
        parts=parts,
        plane_sums=sums(needs_input, parts + batch - 1, *planes.shape[1:]),
        slopes=sums(needs_offset or needs_mask, tiles, *slopes),
        weight_sums=sums(needs_weight, parts, weight.numel() // group_outputs, group_outputs),
    )
    return as_given(given, (grad_input, grad_offset, grad_mask, grad_weight))


def _allocator(call: Call | BackwardCall) -> Allocate:
    """Only the tower passes tokens."""
    return new_buffer if call.sizes else new_result


def _fields(
    backend: Backend, call: Call | BackwardCall, geometry: Geometry, widest_plane: int
) -> dict[str, Any]:
    input, weight, real = call.input, call.weight, wide_type(call.input)
    if not weight.is_contiguous(memory_format=torch.channels_last):
        weight = weight.contiguous()
    return {
        "input": _readable(input, real),
        "offset": _readable(call.offset, real),
        "mask": _readable(call.mask, real),
        "weight": cast(weight, real),
        "planes": _new_planes(input, geometry, widest_plane),
        "is_paired": input.dtype == torch.bfloat16
        and geometry.groups == 1 < input.shape[2]
        and backend.name == "avx512"
        and _gains_from_pairs(),
        **geometry._asdict(),
    }


def _new_planes(input: Tensor, geometry: Geometry, widest: int) -> Tensor:
    """Room for the input, laid out as csrc/deform_conv/cpu_planes.h describes."""
    channels = input.shape[2] // geometry.offset_groups
    count = -(-channels // widest)
    width = 4 if channels <= 4 else 8 if channels <= 8 else 16 * -(-channels // (16 * count))
    pixels = 1 + sum((h + 2) * (w + 1) for h, w in level_shapes(geometry.input_levels))
    shape = len(input), geometry.offset_groups * -(-channels // width), pixels, width
    return new_buffer(input, shape, wide_type(input))


def _stored_type(tensor: Tensor, real: torch.dtype) -> torch.dtype:
    """The kernels convert between bfloat16 and float32 as they read and write."""
    return tensor.dtype if (tensor.dtype, real) == (torch.bfloat16, torch.float32) else real


def _readable(tensor: MaybeTensor, real: torch.dtype) -> MaybeTensor:
    return tensor if tensor is None else cast(tensor, _stored_type(tensor, real))


@cache
def _gains_from_pairs() -> bool:
    """AVX512-BF16 doubles AMD's rate. We have not measured it on the processors that have AMX."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"))
