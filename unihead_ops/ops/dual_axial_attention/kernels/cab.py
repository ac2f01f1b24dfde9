"""The cross-axis aggregation block (CAB) in Triton: two depthwise 3×3 convolutions of the values.

Going forward it is the attention kernel's epilogue. Going backward, a program takes `CHANNELS` of
the `heads·D` channels through a run of `RUN` tokens, in (`STEP` tokens, 2 axes, `CHANNELS`) tiles.
It reads the nine neighbours' incoming gradients once, for both the values' gradient and its own
share of the weights', which stays in registers until the run ends.

`cab_taps` is contiguous `(2, 9, heads·D)`. The shares are float32 `(runs, 2, 10, heads·D)`, the
tenth row being the bias's.
"""

import triton
import triton.language as tl

from unihead_ops._backends.triton import level_of_tile, reveal, store, stride
from unihead_ops.ops.dual_axial_attention.kernels.tiles import (
    cells_at,
    mask_at,
    pointers_at,
    tokens_at,
)


@triton.jit
def cab_tile(
    v,
    cab_taps,
    cab_bias,
    lanes,
    group,
    positions,
    valid,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STRIPE: tl.constexpr,
):
    """One axis's convolution at `positions`, as a float32 (position, head, channel) tile."""
    _, axis, heads, channels, real = lanes
    row, column, height, width = cells_at(group, positions, STRIPE)
    centre = pointers_at(v, lanes, tokens_at(group, positions, STRIPE))
    flat = (heads[:, None] * HEAD_SIZE + channels[None, :])[None, :, :]
    result = tl.zeros((positions.shape[0], heads.shape[0], channels.shape[0]), tl.float32)
    if cab_bias is not None:
        bias = tl.load(cab_bias + axis * HEADS * HEAD_SIZE + flat, real[None, :, :], 0.0)
        result += bias.to(tl.float32)
    for tap in tl.static_range(9):
        step, inside = _neighbour(row, column, height, width, tap)
        values = tl.load(centre + step * stride(v, 1), mask_at(lanes, valid & inside), 0.0)
        taps = cab_taps + (axis * 9 + tap) * HEADS * HEAD_SIZE
        result += values.to(tl.float32) * tl.load(taps + flat, real[None, :, :], 0.0).to(tl.float32)
    return result


@triton.jit
def dual_axial_backward_values(
    v,
    cab_taps,
    grad_out,
    axis_grad_v,
    grad_v,
    cab_shares,
    sizes,
    image_tokens,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """`grad_v`, from both axes' attention and the CAB, and `cab_shares`. Either may be None."""
    channel_blocks = (HEADS * HEAD_SIZE + CHANNELS - 1) // CHANNELS
    run = tl.program_id(0) // channel_blocks
    image_runs = tl.cdiv(reveal(image_tokens), RUN)
    image, begin = run // image_runs, run % image_runs * RUN
    # Every access spans the whole tile. One of a smaller shape would get another layout, and its
    # values would pass through shared memory.
    axes = tl.broadcast_to(tl.arange(0, 2)[None, :, None], (STEP, 2, CHANNELS))
    flat = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    real = flat < HEADS * HEAD_SIZE

    zeros = tl.zeros((STEP, 2, CHANNELS), tl.float32)
    bias_sums = zeros
    tap_sums = (zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros)
    for first in range(begin, tl.minimum(begin + RUN, reveal(image_tokens)), STEP):
        tokens = first + tl.arange(0, STEP)[:, None, None]
        valid = (tokens < reveal(image_tokens)) & real
        place = (image, tokens, axes, flat)
        total = zeros
        if grad_v is not None:
            total = tl.load(_pointers(axis_grad_v, place, HEAD_SIZE), valid, 0.0).to(tl.float32)
        if cab_taps is not None:
            _, _, height, width, cell = level_of_tile(sizes, tokens, 1)
            centre = _pointers(grad_out, place, HEAD_SIZE)
            values = tl.load(_pointers(v, place, HEAD_SIZE), valid, 0.0).to(tl.float32)
            new_sums = ()  # Triton has no lists.
            for tap in tl.static_range(9):
                # The output that read this token through `tap` lies in the opposite direction.
                step, inside = _neighbour(cell // width, cell % width, height, width, 8 - tap)
                grads = tl.load(centre + step * stride(grad_out, 1), valid & inside, 0.0)
                grads = grads.to(tl.float32)
                taps = tl.load(cab_taps + (axes * 9 + tap) * HEADS * HEAD_SIZE + flat, real, 0.0)
                total += grads * taps.to(tl.float32)
                new_sums += (tap_sums[tap] + grads * values,)
                if tap == 4:
                    bias_sums += grads
            tap_sums = new_sums
        if grad_v is not None:
            total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), total.shape)
            store(_pointers(grad_v, place, HEAD_SIZE), total, valid & (axes == 0))

    if cab_shares is not None:
        both_axes = run.to(tl.int64) * 2 + tl.arange(0, 2)[None, :, None]
        shares = cab_shares + both_axes * 10 * HEADS * HEAD_SIZE + flat
        for row in tl.static_range(10):
            sums = bias_sums if row == 9 else tap_sums[row]
            tl.store(shares + row * HEADS * HEAD_SIZE, tl.sum(sums, 0, keep_dims=True), real)


@triton.jit
def _neighbour(row, column, height, width, TAP: tl.constexpr):
    """How many tokens away a tap is, and whether it is on the map, given that the centre is."""
    rows_inside = (row > 0, row >= 0, row < height - 1)
    columns_inside = (column > 0, column >= 0, column < width - 1)
    return (TAP // 3 - 1) * width + (TAP % 3 - 1), rows_inside[TAP // 3] & columns_inside[TAP % 3]


@triton.jit
def _pointers(tensor, place, HEAD_SIZE: tl.constexpr):
    image, tokens, axes, flat = place
    within_token = flat // HEAD_SIZE * stride(tensor, len(tensor.strides) - 1) + flat % HEAD_SIZE
    within_token += axes * (stride(tensor, 2) if len(tensor.strides) == 4 else 0)  # v has no axes.
    return tensor.data + image * stride(tensor, 0) + within_token + tokens * stride(tensor, 1)
