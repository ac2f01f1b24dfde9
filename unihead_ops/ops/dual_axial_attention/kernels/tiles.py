"""How the dual-axial attention kernels find their work and move tiles.

A *group* is the tokens that attend to one another: `STRIPE` columns or rows of one level, counted
line after line. A program owns `OWN` consecutive positions of one group, for `HEAD_BLOCK` heads.
Programs run over head blocks first, then positions, groups, axes, levels and images.

Tiles move as (position, head, channel), so that four 16-wide heads fill a cache line, and are
multiplied as (head, position, channel), with one warp to a head.
"""

import triton
import triton.language as tl

from unihead_ops._backends.triton import reveal, store, stride


@triton.jit
def locate(
    sizes,
    image_blocks,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STRIPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    OWN: tl.constexpr,
):
    """This program's `lanes` and `group`, the group's length, and its own positions in it."""
    head_blocks = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    program = tl.program_id(0)
    image = program // head_blocks // reveal(image_blocks)
    remaining = program // head_blocks % reveal(image_blocks)

    axis, start, lines, line_length, block = 0, 0, 0, 0, 0
    tokens_before = 0
    for level in tl.static_range(len(sizes) // 2):
        for candidate in tl.static_range(2):
            across = reveal(sizes[2 * level + 1 - candidate])
            along = reveal(sizes[2 * level + candidate])
            reached = remaining >= 0
            axis = tl.where(reached, candidate, axis)
            start = tl.where(reached, tokens_before, start)
            lines = tl.where(reached, across, lines)
            line_length = tl.where(reached, along, line_length)
            block = tl.where(reached, remaining, block)
            remaining -= tl.cdiv(across, STRIPE) * tl.cdiv(tl.minimum(across, STRIPE) * along, OWN)
        tokens_before += reveal(sizes[2 * level]) * reveal(sizes[2 * level + 1])

    group_blocks = tl.cdiv(tl.minimum(lines, STRIPE) * line_length, OWN)
    first_line = block // group_blocks * STRIPE
    length = tl.minimum(lines - first_line, STRIPE) * line_length
    positions = block % group_blocks * OWN + tl.arange(0, OWN)

    heads = program % head_blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    channels = tl.arange(0, CHANNEL_BLOCK)
    real = (heads < HEADS)[:, None] & (channels < HEAD_SIZE)[None, :]
    lanes = (image, axis, heads, channels, real)
    return lanes, (axis, start, first_line, lines, line_length), length, positions


@triton.jit
def cells_at(group, positions, STRIPE: tl.constexpr):
    """The row and column of each position, and the level's height and width."""
    axis, _, first_line, lines, line_length = group
    if STRIPE == 1:
        line, along = first_line + tl.zeros_like(positions), positions
    else:
        line, along = first_line + positions // line_length, positions % line_length
    by_rows = axis == 1
    row, height = tl.where(by_rows, line, along), tl.where(by_rows, lines, line_length)
    column, width = tl.where(by_rows, along, line), tl.where(by_rows, line_length, lines)
    return row, column, height, width


@triton.jit
def tokens_at(group, positions, STRIPE: tl.constexpr):
    row, column, _, width = cells_at(group, positions, STRIPE)
    return group[1] + row * width + column


@triton.jit
def load_by_position(tensor, lanes, tokens, valid):
    """A (position, head, channel) tile, with zeros wherever there is nothing."""
    return tl.load(pointers_at(tensor, lanes, tokens), mask_at(lanes, valid), 0.0)


@triton.jit
def load_by_head(tensor, lanes, tokens, valid):
    return swap(load_by_position(tensor, lanes, tokens, valid))


@triton.jit
def store_by_position(tensor, lanes, tokens, valid, tile):
    store(pointers_at(tensor, lanes, tokens), tile, mask_at(lanes, valid))


@triton.jit
def swap(tile):
    """Between (position, head, channel) and (head, position, channel)."""
    return tl.permute(tile, (1, 0, 2))


@triton.jit
def transposed(tile):
    """From (head, position, channel) to (head, channel, position)."""
    return tl.permute(tile, (0, 2, 1))


@triton.jit
def statistic_offsets(lanes, tokens, valid, image_tokens, HEADS: tl.constexpr):
    """The (head, position) offsets and mask in a contiguous `(B, S, 2, heads)` tensor."""
    image, axis, heads, _, _ = lanes
    rows = (image.to(tl.int64) * reveal(image_tokens) + tokens) * 2 + axis
    return rows[None, :] * HEADS + heads[:, None], valid[None, :] & (heads < HEADS)[:, None]


@triton.jit
def pointers_at(tensor, lanes, tokens):
    image, axis, heads, channels, _ = lanes
    first = tensor.data + image * stride(tensor, 0)
    if len(tensor.strides) == 4:  # The values have no axis dimension.
        first += axis * stride(tensor, 2)
    within_token = heads[:, None] * stride(tensor, len(tensor.strides) - 1) + channels[None, :]
    return first + within_token[None, :, :] + (tokens * stride(tensor, 1))[:, None, None]


@triton.jit
def mask_at(lanes, valid):
    return valid[:, None, None] & lanes[4][None, :, :]
