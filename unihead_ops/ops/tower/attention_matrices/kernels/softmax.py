"""The folded attention's steps between its matrix multiplications. call.py gives the layouts.

The 4C weight rows are the queries' `(t, h, i)` and then the keys' `(t, s, h, j)`. A row `w` gives a
channel whose squared length over a level is `w G wᵀ`. Its pull is the gradient of that square.
"""

import triton
import triton.language as tl

from unihead_ops._backends.triton import reveal
from unihead_ops.ops.channel_attention import reference

_SMALLEST_SQUARE = tl.constexpr(reference.NORM_FLOOR**2)
_GRAM_EPS = tl.constexpr(2.0**-23)


@triton.jit
def _weight_rows(program, C: tl.constexpr, ROWS: tl.constexpr):
    """A program's rows, which are all queries' or all keys'.

    Returns their numbers, whether they are keys', their streams, their places among the weights,
    and their places in one level's `queries_gram` or `keys_gram`.
    """
    blocks = tl.cdiv(2 * C, ROWS)
    are_keys = program // blocks % 2 == 1
    rows = program % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    half = rows // (C // 2)
    stream = tl.where(are_keys, half % 2, 1 - rows // C)
    weight = tl.where(are_keys, half * C + rows % (C // 2), rows) * C
    product = tl.where(are_keys, rows, 2 * rows + stream) * C
    return rows, are_keys, stream, weight, product


@triton.jit
def folded_lengths(
    gram,
    queries,
    key_values,
    queries_gram,
    keys_gram,
    lengths,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program takes some rows on one level."""
    level = (tl.program_id(0) // (2 * tl.cdiv(2 * C, ROWS))).to(tl.int64)
    rows, are_keys, stream, weight, product = _weight_rows(tl.program_id(0), C, ROWS)
    channels = tl.arange(0, WIDTH)[None, :]
    inside = (rows < 2 * C) & (channels < C)
    weights, products = queries, queries_gram + level * (4 * C * C)
    if are_keys:
        weights, products = key_values, keys_gram + level * (2 * C * C)
    w = tl.load(weights + weight + channels, inside, 0.0)
    square = tl.sum(w * tl.load(products + product + channels, inside, 0.0), 1)[:, None]

    diagonal = gram + level * (4 * C * C) + channels * (2 * C + 1)
    first = tl.sum(tl.load(diagonal, channels < C, 0.0))
    second = tl.sum(tl.load(diagonal + C * (2 * C + 1), channels < C, 0.0))
    noise = _GRAM_EPS / C * tl.where(stream == 0, first, second)
    floor = noise * tl.sum(w * w, 1)[:, None] + _SMALLEST_SQUARE
    is_floored = square < floor
    lengths += level * (8 * C) + tl.where(are_keys, 2 * C, 0) + rows
    tl.store(lengths, tl.rsqrt(tl.where(is_floored, floor, square)), rows < 2 * C)
    tl.store(lengths + 4 * C, tl.where(is_floored, 0.0, -0.5 / square), rows < 2 * C)


@triton.jit
def folded_pulls(
    queries,
    key_values,
    queries_gram,
    keys_gram,
    pulls,
    grad_queries_gram,
    grad_keys_gram,
    grad_queries,
    grad_key_values,
    count,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Takes the pulls back to both factors of each square. A program takes some rows' levels.

    It starts the gradients of the queries' and keys' weights, and of `keys_gram`, and adds to that
    of `queries_gram`. A key's weights get both factors' shares here, since `G` is symmetric.
    """
    rows, are_keys, _, weight, product = _weight_rows(tl.program_id(0), C, ROWS)
    channels = tl.arange(0, WIDTH)[None, :]
    inside = (rows < 2 * C) & (channels < C)
    weights, products, grad_weights, grad_products = (
        queries,
        queries_gram,
        grad_queries,
        grad_queries_gram,
    )
    if are_keys:
        weights, products, grad_weights, grad_products = (
            key_values,
            keys_gram,
            grad_key_values,
            grad_keys_gram,
        )
    level_size = tl.where(are_keys, 2 * C * C, 4 * C * C).to(tl.int64)
    pulls += tl.where(are_keys, 2 * C, 0) + rows
    w = tl.load(weights + weight + channels, inside, 0.0)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for level in range(reveal(count)):
        pull = tl.load(pulls + level * (4 * C), rows < 2 * C, 0.0)
        at = level * level_size + product + channels
        total += pull * tl.load(products + at, inside, 0.0)
        before = tl.load(grad_products + at, inside & ~are_keys, 0.0)
        tl.store(grad_products + at, before + pull * w, inside)
    tl.store(grad_weights + weight + channels, tl.where(are_keys, 2.0, 1.0) * total, inside)


@triton.jit
def _head(head, C: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """For one of the `(n, t, h)`: its level, its first query's row, and its keys' rows."""
    SIZE: tl.constexpr = C // HEADS
    level, t, h = (head // (2 * HEADS)).to(tl.int64), head // HEADS % 2, head % HEADS
    columns = tl.arange(0, WIDTH)[None, :]
    s, j = columns // (SIZE // 2), columns % (SIZE // 2)
    return level, t * C + h * SIZE, 2 * C + ((2 * t + s) * HEADS + h) * (SIZE // 2) + j, columns


@triton.jit
def _inverse(lengths, level, rows, mask, C: tl.constexpr):
    if lengths is None:
        inverse = tl.full(rows.shape, 1.0, tl.float32)
    else:
        inverse = tl.load(lengths + level * (8 * C) + rows, mask, 0.0)
    return inverse


@triton.jit
def folded_softmax(
    scores,
    lengths,
    temperature,
    attention,
    C: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program takes some of a head's queries."""
    SIZE: tl.constexpr = C // HEADS
    head, part = tl.program_id(0) // tl.cdiv(SIZE, ROWS), tl.program_id(0) % tl.cdiv(SIZE, ROWS)
    level, first_query, keys, columns = _head(head, C, HEADS, WIDTH)
    rows = part * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside = (
        (head.to(tl.int64) * SIZE + rows) * SIZE + columns,
        (rows < SIZE) & (columns < SIZE),
    )
    cosines = tl.load(scores + at, inside, 0.0) * _inverse(
        lengths, level, first_query + rows, rows < SIZE, C
    )
    cosines *= _inverse(lengths, level, keys, columns < SIZE, C)
    logits = tl.where(
        columns < SIZE, cosines * tl.load(temperature + head % (2 * HEADS)), -float("inf")
    )
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    tl.store(attention + at, weights / tl.sum(weights, 1)[:, None], inside)


@triton.jit
def folded_softmax_backward(
    scores,
    lengths,
    temperature,
    attention,
    grad_attention,
    grad_scores,
    pulls,
    temperature_shares,
    C: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program takes a whole head, since a key's pull sums over all its queries."""
    SIZE: tl.constexpr = C // HEADS
    head = tl.program_id(0)
    level, first_query, keys, columns = _head(head, C, HEADS, WIDTH)
    of_keys = _inverse(lengths, level, keys, columns < SIZE, C)
    heat = tl.load(temperature + head % (2 * HEADS))
    column_sums = tl.zeros((1, WIDTH), tl.float32)
    for first in range(0, SIZE, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        at, inside = (
            (head.to(tl.int64) * SIZE + rows) * SIZE + columns,
            (rows < SIZE) & (columns < SIZE),
        )
        of_queries = _inverse(lengths, level, first_query + rows, rows < SIZE, C)
        weights, grad = (
            tl.load(attention + at, inside, 0.0),
            tl.load(grad_attention + at, inside, 0.0),
        )
        grad_logits = weights * (grad - tl.sum(grad * weights, 1)[:, None])
        tl.store(grad_scores + at, grad_logits * heat * of_queries * of_keys, inside)
        shares = grad_logits * (tl.load(scores + at, inside, 0.0) * of_queries * of_keys)
        column_sums += tl.sum(shares, 0)[None, :]
        if lengths is not None:
            _store_pulls(
                pulls,
                lengths,
                level,
                first_query + rows,
                heat * tl.sum(shares, 1)[:, None],
                rows < SIZE,
                C,
            )
    if lengths is not None:
        _store_pulls(pulls, lengths, level, keys, heat * column_sums, columns < SIZE, C)
    tl.store(temperature_shares + head, tl.sum(column_sums))


@triton.jit
def _store_pulls(pulls, lengths, level, rows, grad_logarithms, mask, C: tl.constexpr):
    slopes = tl.load(lengths + level * (8 * C) + 4 * C + rows, mask, 0.0)
    tl.store(pulls + level * (4 * C) + rows, grad_logarithms * slopes, mask)
