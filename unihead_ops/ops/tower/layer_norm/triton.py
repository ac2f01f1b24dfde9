"""A residual sum and its LayerNorm, without scale or shift.

A program holds whole rows of contiguous `(rows, channels)` tensors, 2,048 values in all, so each
tensor is read or written once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from unihead_ops._backends.triton import block_size, ceil_div, launch, store

_BLOCK_VALUES = 2048


def forward(total_bias: Tensor | None = None, **arguments: Any) -> None:
    """`total_bias`, `(streams, channels)`, is added to the stored sum, and not to its norm."""
    streams = 1 if total_bias is None else len(total_bias)
    _launch(_layer_norm_forward, total_bias=total_bias, STREAMS=streams, **arguments)


def backward(**arguments: Any) -> None:
    _launch(_layer_norm_backward, **arguments)


def _launch(kernel: Any, normal: Tensor, **arguments: Any) -> None:
    channels = normal.shape[-1]
    row_count = normal.numel() // channels
    block_channels = block_size(channels)
    block_rows = max(_BLOCK_VALUES // block_channels, 1)
    launch(
        kernel,
        ceil_div(row_count, block_rows),
        normal.device,
        normal=normal,
        row_count=row_count,
        CHANNELS=channels,
        BLOCK_ROWS=block_rows,
        BLOCK_CHANNELS=block_channels,
        **arguments,
    )


@triton.jit
def _tile(row_count, CHANNELS, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (rows[:, None] < row_count) & (channels < CHANNELS)
    return rows, rows[:, None] * CHANNELS + channels, inside


@triton.jit(do_not_specialize=["row_count"])
def _layer_norm_forward(
    input,
    branch,
    total,
    total_bias,
    normal,
    inverse_deviation,
    row_count,
    eps,
    centre,
    STREAMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    rows, offsets, inside = _tile(row_count, CHANNELS, BLOCK_ROWS, BLOCK_CHANNELS)
    x = tl.load(input + offsets, inside, 0.0).to(tl.float32)
    if branch is not None:
        x += tl.load(branch + offsets, inside, 0.0).to(tl.float32)
    if total_bias is not None:
        of_stream = rows[:, None] % STREAMS * CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
        store(
            total + offsets, x + tl.load(total_bias + of_stream, inside, 0.0).to(tl.float32), inside
        )
    elif total is not None:
        store(total + offsets, x, inside)
    deviation = tl.where(inside, x - tl.sum(x, 1)[:, None] / CHANNELS, 0.0)
    inverse = tl.rsqrt(tl.sum(deviation * deviation, 1) / CHANNELS + eps)
    tl.store(inverse_deviation + rows, inverse, rows < row_count)
    store(normal + offsets, deviation * inverse[:, None] + centre, inside)


@triton.jit(do_not_specialize=["row_count"])
def _layer_norm_backward(
    normal,
    inverse_deviation,
    grad_total,
    grad_normal,
    grad_input,
    row_count,
    centre,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    rows, offsets, inside = _tile(row_count, CHANNELS, BLOCK_ROWS, BLOCK_CHANNELS)
    direction = tl.load(normal + offsets, inside, 0.0).to(tl.float32) - centre
    grad = tl.load(grad_normal + offsets, inside, 0.0).to(tl.float32)
    mean = tl.sum(grad, 1)[:, None] / CHANNELS
    along = tl.sum(grad * direction, 1)[:, None] / CHANNELS
    inverse = tl.load(inverse_deviation + rows, rows < row_count, 0.0)
    grad = (grad - mean - along * direction) * inverse[:, None]
    if grad_total is not None:
        grad += tl.load(grad_total + offsets, inside, 0.0).to(tl.float32)
    store(grad_input + offsets, grad, inside)
