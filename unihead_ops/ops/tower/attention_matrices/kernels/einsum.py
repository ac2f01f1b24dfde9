"""A small `einsum` of contiguous float32 tensors, in full precision whatever TF32 allows.

An operand is a tensor and a string of indices, and the indices' sizes give its strides. A repeated
index takes a diagonal, a capital runs backwards, and a digit picks one of an axis of two. The
index `n` always comes first, and is the only one whose size is not compiled in.

A program computes one tile of one matrix of the result.
"""

import functools
import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from unihead_ops._backends.triton import Constants, block_size, ceil_div, launch, opaque, reveal

Sizes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class _Axis:
    """An index's size, and its stride in each operand."""

    size: int
    left: int
    right: int
    plus: int
    out: int


@dataclass(frozen=True)
class _Plan:
    start: _Axis  # Each operand's first element.
    rows: _Axis
    columns: _Axis
    depth: _Axis
    batch: Constants  # Innermost first.
    summed: Constants
    programs: int  # For each n, unless that is summed.
    turns: int  # Over `summed`, for each n if that is one of them.
    sums_over_n: bool
    tile: int


def einsum(
    sizes: Sizes,
    count: int,
    equation: str,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    plus: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    """`out = left · right + factor · plus`, by "left,right->out" or "left,right+plus->out".

    With "+=" for the arrow, it adds to `out`. `count` is the size of `n`.
    """
    plan = _plan(sizes, equation)
    launch(
        _einsum,
        plan.programs * (1 if plan.sums_over_n else count),
        out.device,
        left=left,
        right=right,
        plus=out if "+=" in equation else plus,
        out=out,
        factor=factor,
        turns=opaque(plan.turns * (count if plan.sums_over_n else 1)),
        PLAN=plan,
    )
    return out


@functools.cache
def _plan(sizes: Sizes, equation: str) -> _Plan:
    inputs, arrow, out = equation.partition("+=" if "+=" in equation else "->")
    factors, _, plus = inputs.partition("+")
    left, right = factors.split(",")
    size_of = {"n": 2**30, **dict(sizes)}
    layouts = [_layout(x, size_of) for x in (left, right, out if arrow == "+=" else plus, out)]

    def axis(index: str) -> _Axis:
        return _Axis(size_of.get(index, 1), *[layout.get(index, 0) for layout in layouts])

    def widest(indices: list[str]) -> str:
        return max(indices, key=lambda index: (index != "n", size_of[index]))

    kept = [index for index in size_of if index in layouts[3]]
    summed = [index for index in size_of if index in layouts[0] and index not in kept]
    rows = widest([index for index in kept if index not in layouts[1]])
    columns = widest([index for index in kept if index not in layouts[0]])
    depth = widest(summed)
    batch = [index for index in reversed(kept) if index not in (rows, columns)]
    summed = [index for index in reversed(summed) if index != depth]

    def turns(indices: list[str]) -> int:
        return math.prod(size_of[index] for index in indices if index != "n")

    # A sum over n leaves few results, which small tiles spread over the card.
    tile = block_size(max(size_of[rows], size_of[columns]), 16, 32 if "n" in summed else 64)
    tiles = ceil_div(size_of[rows], tile) * ceil_div(size_of[columns], tile)
    return _Plan(
        start=axis(""),
        rows=axis(rows),
        columns=axis(columns),
        depth=axis(depth),
        batch=Constants(tuple(map(axis, batch))),
        summed=Constants(tuple(map(axis, summed))),
        programs=tiles * turns(batch),
        turns=turns(summed),
        sums_over_n="n" in summed,
        tile=tile,
    )


def _layout(indices: str, size_of: dict[str, int]) -> dict[str, int]:
    """Each index's stride, and under "" the offset of the first element."""
    layout, stride = {"": 0}, 1
    for index in reversed(indices):
        name, size = index.lower(), size_of.get(index.lower(), 2)
        if index.isdigit():
            layout[""] += int(index) * stride
        elif index.isupper():
            layout[""] += (size - 1) * stride
            layout[name] = layout.get(name, 0) - stride
        else:
            layout[name] = layout.get(name, 0) + stride
        stride *= size
    return layout


@triton.jit
def _offsets(number, AXES: tl.constexpr):
    """Splits `number` into an index for each axis, and gives its place in each operand."""
    number = number.to(tl.int64)
    left, right = tl.zeros_like(number), tl.zeros_like(number)
    plus, out = tl.zeros_like(number), tl.zeros_like(number)
    COUNT: tl.constexpr = AXES.count
    for axis in tl.static_range(COUNT):
        index, number = number % AXES[axis].size, number // AXES[axis].size
        left, right = left + index * AXES[axis].left, right + index * AXES[axis].right
        plus, out = plus + index * AXES[axis].plus, out + index * AXES[axis].out
    return left, right, plus, out


@triton.jit
def _einsum(left, right, plus, out, factor, turns, PLAN: tl.constexpr):
    STEP: tl.constexpr = 16
    TILE: tl.constexpr = PLAN.tile
    BATCH: tl.constexpr = PLAN.batch
    SUMMED: tl.constexpr = PLAN.summed
    across = tl.cdiv(PLAN.columns.size, TILE)
    tiles = tl.cdiv(PLAN.rows.size, TILE) * across
    tile = tl.program_id(0) % tiles
    at_left, at_right, at_plus, at_out = _offsets(tl.program_id(0) // tiles, BATCH)
    rows = tile // across * TILE + tl.arange(0, TILE)[:, None]
    columns = tile % across * TILE + tl.arange(0, TILE)[None, :]
    has_row, has_column = rows < PLAN.rows.size, columns < PLAN.columns.size
    left += PLAN.start.left + at_left + rows * PLAN.rows.left
    right += PLAN.start.right + at_right + columns * PLAN.columns.right

    total = tl.zeros((TILE, TILE), tl.float32)
    steps = tl.cdiv(PLAN.depth.size, STEP)
    for step in range(reveal(turns) * steps):
        of_left, of_right, _, _ = _offsets(tl.zeros_like(tile) + step // steps, SUMMED)
        depth = step % steps * STEP + tl.arange(0, STEP)
        exists = depth < PLAN.depth.size
        a = tl.load(
            left + of_left + depth[None, :] * PLAN.depth.left, has_row & exists[None, :], 0.0
        )
        b = tl.load(
            right + of_right + depth[:, None] * PLAN.depth.right, exists[:, None] & has_column, 0.0
        )
        total = tl.dot(a, b, total, input_precision="ieee")

    if plus is not None:
        plus += PLAN.start.plus + at_plus + rows * PLAN.rows.plus + columns * PLAN.columns.plus
        total += factor * tl.load(plus, has_row & has_column, 0.0)
    out += PLAN.start.out + at_out + rows * PLAN.rows.out + columns * PLAN.columns.out
    tl.store(out, total, has_row & has_column)
