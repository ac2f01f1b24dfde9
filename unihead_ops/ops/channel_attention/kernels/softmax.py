"""Channel attention's softmax, and its backward pass, in Triton.

The softmax kernels take `ROWS` whole rows of one image's, level's and head's matrix, and start by
adding up the Gram kernel's partial sums. `statistics` is float32 `(B, levels, heads, D + 2, D)`:
qᵀk, then q's squared norms, then k's. Without normalising, the last two rows are absent.

With the cosines C = q̂ᵀk̂ and their gradient G, the tokens' gradients are

    grad_q[n, i] = (Σⱼ G[i, j] · k̂[n, j] - q̂[n, i] · Σⱼ G[i, j] · C[i, j]) / ‖q[:, i]‖

and the same for k. G grows with the token count and the loss scale, so each of its rows is stored
over its largest entry, which float16 can always hold. The float32 vectors that complete the
formula are the rows of `terms`, `(B, levels, heads, KEY_PULLS + row blocks, D)`.
"""

import triton
import triton.language as tl

from unihead_ops._backends.triton import LOG2_E, store
from unihead_ops.ops.channel_attention import reference
from unihead_ops.ops.channel_attention.kernels.matmul import (
    chunks_of,
    load_tokens,
    locate_tile,
    matrix_offsets,
    multiply,
    split_index,
    store_tokens,
    sum_chunks,
)

NORM_FLOOR = tl.constexpr(reference.NORM_FLOOR)
SMALLEST_SCALE = tl.constexpr(1e-30)  # For a row of zeros.

ROW_SCALE = tl.constexpr(0)  # What each row of G was divided by.
QUERY_SCALE = tl.constexpr(1)  # That, over q's norm.
KEY_SCALE = tl.constexpr(2)  # One over k's norm.
TEMPERATURE_GRAD = tl.constexpr(3)  # Each row's share.
QUERY_PULL = tl.constexpr(4)  # What multiplies q in its own gradient.
KEY_PULLS = tl.constexpr(5)  # The same for k, as one share from each block of rows.


@triton.jit
def channel_softmax(
    partials,
    temperature,
    statistics,
    weights,
    sizes,
    chunk_tokens,
    image_chunks,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """From the partial sums of qᵀk to `statistics` and the attention `weights`."""
    matrix, rows, columns, offsets, mask = _locate_rows(SIZE, ROWS, WIDTH)
    length: tl.constexpr = (SIZE + 2 * NORMALIZE) * SIZE
    chunks = chunks_of(partials, matrix, sizes, chunk_tokens, image_chunks, HEADS, length)
    saved = statistics + matrix.to(tl.int64) * length
    cosines = sum_chunks(chunks, offsets, mask)
    tl.store(saved + offsets, cosines, mask)
    if NORMALIZE:
        q_squares = sum_chunks(chunks, SIZE * SIZE + rows, rows < SIZE)
        k_squares = sum_chunks(chunks, (SIZE + 1) * SIZE + columns, columns < SIZE)
        tl.store(saved + SIZE * SIZE + rows, q_squares, rows < SIZE)
        if tl.min(rows) == 0:
            tl.store(saved + (SIZE + 1) * SIZE + columns, k_squares, columns < SIZE)
        cosines = cosines * _inverse_norm(q_squares) * _inverse_norm(k_squares)
    heat = tl.load(temperature + matrix % HEADS).to(tl.float32)
    attention = _softmax(cosines * heat, columns < SIZE)
    store(weights + matrix.to(tl.int64) * SIZE * SIZE + offsets, attention, mask)


@triton.jit
def channel_softmax_backward(
    partials,
    temperature,
    statistics,
    weights,
    cosine_grads,
    terms,
    sizes,
    chunk_tokens,
    image_chunks,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """`weights` again, and from the partial sums of grad_outᵀv, if any, G and `terms`."""
    matrix, rows, columns, offsets, mask = _locate_rows(SIZE, ROWS, WIDTH)
    saved = statistics + matrix.to(tl.int64) * (SIZE + 2 * NORMALIZE) * SIZE
    q_squares, k_squares = tl.full((ROWS, 1), 1, tl.float32), tl.full((1, WIDTH), 1, tl.float32)
    if NORMALIZE:
        q_squares = tl.load(saved + SIZE * SIZE + rows, rows < SIZE, 1.0)
        k_squares = tl.load(saved + (SIZE + 1) * SIZE + columns, columns < SIZE, 1.0)
    q_scale, k_scale = _inverse_norm(q_squares), _inverse_norm(k_squares)
    cosines = tl.load(saved + offsets, mask, 0.0) * q_scale * k_scale
    heat = tl.load(temperature + matrix % HEADS).to(tl.float32)
    attention = _softmax(cosines * heat, columns < SIZE)
    matrix_start = matrix.to(tl.int64) * SIZE * SIZE
    store(weights + matrix_start + offsets, attention, mask)

    if partials is not None:
        chunks = chunks_of(partials, matrix, sizes, chunk_tokens, image_chunks, HEADS, SIZE * SIZE)
        weight_grads = sum_chunks(chunks, offsets, mask)
        mean_grad = tl.sum(attention * weight_grads, 1, keep_dims=True)
        logit_grads = attention * (weight_grads - mean_grad)
        grads = logit_grads * heat
        row_scale = tl.maximum(tl.max(tl.abs(grads), 1, keep_dims=True), SMALLEST_SCALE)
        store(cosine_grads + matrix_start + offsets, grads / row_scale, mask)

        own = _terms_of(terms, matrix, SIZE, ROWS)
        heat_grads = tl.sum(logit_grads * cosines, 1, keep_dims=True)
        tl.store(own + ROW_SCALE * SIZE + rows, row_scale, rows < SIZE)
        tl.store(own + QUERY_SCALE * SIZE + rows, row_scale * q_scale, rows < SIZE)
        tl.store(own + TEMPERATURE_GRAD * SIZE + rows, heat_grads, rows < SIZE)
        block = tl.min(rows) // ROWS
        tl.store(own + KEY_SCALE * SIZE + columns, k_scale, (columns < SIZE) & (block == 0))
        if NORMALIZE:
            q_pull = heat_grads * heat * _inverse_square(q_squares)
            k_pull = tl.sum(grads * cosines, 0, keep_dims=True) * _inverse_square(k_squares)
            tl.store(own + QUERY_PULL * SIZE + rows, q_pull, rows < SIZE)
            tl.store(own + (KEY_PULLS + block) * SIZE + columns, k_pull, columns < SIZE)


@triton.jit
def channel_token_gradients(
    q,
    k,
    grad_out,
    weights,
    cosine_grads,
    terms,
    grad_q,
    grad_k,
    grad_v,
    sizes,
    image_tiles,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One (`TOKENS`, `COLUMNS`) tile of one gradient, unless that is None.

    A tile's three programs are neighbours, so that q and k come from memory only once.
    """
    program, which = tl.program_id(0) // 3, tl.program_id(0) % 3
    place, matrix, channels, count = locate_tile(
        program, sizes, image_tiles, HEADS, SIZE, TOKENS, COLUMNS
    )
    real = channels < SIZE
    own = _terms_of(terms, matrix, SIZE, ROWS)
    if grad_q is not None and which == 0:
        by_rows = (cosine_grads + matrix * SIZE * SIZE, SIZE, 1)
        scales = own + KEY_SCALE * SIZE
        result = multiply(k, place, scales, 1.0, by_rows, channels, SIZE, SIZE, STEP, PRECISION)
        scale = tl.load(own + QUERY_SCALE * SIZE + channels, real, 0.0)[None, :]
        if NORMALIZE:
            pull = tl.load(own + QUERY_PULL * SIZE + channels, real, 0.0)[None, :]
            result = _through_norm(result, scale, q, pull, place, channels, count, SIZE)
        else:
            result *= scale
        store_tokens(grad_q, place, channels, SIZE, result)
    if grad_k is not None and which == 1:
        # This sum runs over G's rows, so their scales go with q, relative to the largest.
        every = tl.arange(0, WIDTH)
        largest = tl.max(tl.load(own + ROW_SCALE * SIZE + every, every < SIZE, 0.0))
        by_columns = (cosine_grads + matrix * SIZE * SIZE, 1, SIZE)
        scales = own + QUERY_SCALE * SIZE
        result = multiply(
            q, place, scales, 1 / largest, by_columns, channels, SIZE, SIZE, STEP, PRECISION
        )
        scale = largest * tl.load(own + KEY_SCALE * SIZE + channels, real, 0.0)[None, :]
        if NORMALIZE:
            shares = (own + KEY_PULLS * SIZE, SIZE, (SIZE + ROWS - 1) // ROWS)
            pull = sum_chunks(shares, channels[None, :], real[None, :])
            result = _through_norm(result, scale, k, pull, place, channels, count, SIZE)
        else:
            result *= scale
        store_tokens(grad_k, place, channels, SIZE, result)
    if grad_v is not None and which == 2:
        attention = (weights + matrix * SIZE * SIZE, 1, SIZE)
        result = multiply(
            grad_out, place, None, 1.0, attention, channels, SIZE, SIZE, STEP, PRECISION
        )
        store_tokens(grad_v, place, channels, SIZE, result)


@triton.jit
def _through_norm(product, scale, x, pull, place, channels, level_tokens, SIZE: tl.constexpr):
    """`product · scale - x · pull`, with a `scale` and a `pull` for each channel."""
    # A lone token normalises to ±1, and then only rounding would be left.
    image, head, tokens, _ = place
    first = (
        image,
        head,
        tl.min(tokens, 0, keep_dims=True),
        tl.full((1,), level_tokens == 1, tl.int1),
    )
    lone = load_tokens(x, first, channels, SIZE).to(tl.float32)
    keep = tl.where(tl.abs(lone) >= NORM_FLOOR, 0.0, 1.0)
    tile = load_tokens(x, place, channels, SIZE).to(tl.float32)
    return product * (scale * keep) - tile * (pull * keep)


@triton.jit
def _locate_rows(SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    matrix, block = split_index(tl.program_id(0), SIZE, ROWS)
    rows, columns = block * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    offsets, mask = matrix_offsets(rows, columns, SIZE, SIZE)
    return matrix, rows[:, None], columns[None, :], offsets, mask


@triton.jit
def _terms_of(terms, matrix, SIZE: tl.constexpr, ROWS: tl.constexpr):
    return terms + matrix.to(tl.int64) * (KEY_PULLS + (SIZE + ROWS - 1) // ROWS) * SIZE


@triton.jit
def _softmax(logits, real):
    logits = tl.where(real, logits, -float("inf"))
    powers = tl.exp2((logits - tl.max(logits, 1, keep_dims=True)) * LOG2_E)
    return powers / tl.sum(powers, 1, keep_dims=True)


@triton.jit
def _inverse_norm(squares):
    return 1 / tl.maximum(tl.sqrt_rn(squares), NORM_FLOOR)


@triton.jit
def _inverse_square(squares):
    """Zero below the floor, where the divisor is a constant and has no gradient."""
    floor = NORM_FLOOR * NORM_FLOOR
    return tl.where(squares < floor, 0.0, 1 / tl.maximum(squares, floor))
