"""The two products that pass over the tokens, in Triton. Each is one launch for all levels.

The Gram kernel sums aᵀb over one chunk of one level's tokens, into an (`ROW_BLOCK`,
`COLUMN_BLOCK`) float32 tile, `STEP` tokens at a time. Its partial sums are contiguous
`(B, chunks, heads, rows, columns)`, and are added in a fixed order, so there are no atomics.

The apply kernel multiplies a (`TOKENS`, depth) tile by its level's matrix, `STEP` channels at a
time, for `COLUMNS` output channels. Matrices are contiguous `(B, levels, heads, rows, columns)`.
"""

import triton
import triton.language as tl

from unihead_ops._backends.triton import (
    dot,
    level_of_tile,
    narrow,
    reveal,
    store,
    stride,
    tiles_of_level,
)

CHUNKS_AT_ONCE = tl.constexpr(8)  # Partial sums come from L2, so several loads must be in flight.


@triton.jit
def partial_grams(
    a,
    b,
    partials,
    sizes,
    chunk_tokens,
    image_chunks,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SQUARES: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """With `SQUARES`, two more rows hold each channel's sum of squares: a's, and then b's.

    Every second program then sums those, while its neighbour's tiles are in L2. They must not share
    the product's loop. On sm_90, Triton gives a tile that is also read into registers one buffer
    too few, and refills it while a wgmma still reads it (Triton's issue 6691).
    """
    program, role = tl.program_id(0) // (1 + SQUARES), tl.program_id(0) % (1 + SQUARES)
    program, column_block = split_index(program, COLUMNS, COLUMN_BLOCK)
    matrix, row_block = split_index(program, ROWS, ROW_BLOCK)
    chunk, head = matrix // HEADS, matrix % HEADS
    image = chunk // reveal(image_chunks)
    _, start, height, width, begin = level_of_tile(
        sizes, chunk % reveal(image_chunks), reveal(chunk_tokens)
    )
    end = start + tl.minimum(begin + reveal(chunk_tokens), height * width)
    rows = row_block * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    columns = column_block * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)
    partial = partials + matrix.to(tl.int64) * (ROWS + 2 * SQUARES) * COLUMNS

    if SQUARES and role == 1:
        run, squares = (image, head, start + begin, end), partial + ROWS * COLUMNS
        if column_block == 0:
            tl.store(squares + rows, _sum_squares(a, run, rows, ROWS, STEP), rows < ROWS)
        if row_block == 0:
            of_b = _sum_squares(b, run, columns, COLUMNS, STEP)
            tl.store(squares + COLUMNS + columns, of_b, columns < COLUMNS)
    else:
        gram = tl.zeros((ROW_BLOCK, COLUMN_BLOCK), tl.float32)
        for first in range(start + begin, end, STEP):
            tokens = first + tl.arange(0, STEP)
            place = (image, head, tokens, tokens < end)
            a_tile = load_tokens(a, place, rows, ROWS)
            gram = dot(tl.trans(a_tile), load_tokens(b, place, columns, COLUMNS), gram, PRECISION)
        offsets, mask = matrix_offsets(rows, columns, ROWS, COLUMNS)
        tl.store(partial + offsets, gram, mask)


@triton.jit
def _sum_squares(x, run, channels, SIZE: tl.constexpr, STEP: tl.constexpr):
    image, head, begin, end = run
    total = tl.zeros((2 * STEP, channels.shape[0]), tl.float32)
    for first in tl.range(begin, end, 2 * STEP, num_stages=4):
        tokens = first + tl.arange(0, 2 * STEP)
        tile = load_tokens(x, (image, head, tokens, tokens < end), channels, SIZE).to(tl.float32)
        total += tile * tile
    return tl.sum(total, 0)


@triton.jit
def sum_partial_grams(
    partials,
    grams,
    sizes,
    chunk_tokens,
    image_chunks,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Adds up each level's chunks, for `BLOCK` of a matrix's `SIZE` elements."""
    matrix, block = split_index(tl.program_id(0), SIZE, BLOCK)
    offsets = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    chunks = chunks_of(partials, matrix, sizes, chunk_tokens, image_chunks, HEADS, SIZE)
    total = sum_chunks(chunks, offsets, offsets < SIZE)
    tl.store(grams + matrix.to(tl.int64) * SIZE + offsets, total, offsets < SIZE)


@triton.jit
def apply_level_matrices(
    x,
    matrices,
    row_scales,
    out,
    sizes,
    image_tiles,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """out[n, i] = Σⱼ matrix[i, j] · x[n, j], times `row_scales[i]` unless that is None."""
    place, matrix, channels, _ = locate_tile(
        tl.program_id(0), sizes, image_tiles, HEADS, ROWS, TOKENS, COLUMNS
    )
    weights = (matrices + matrix * ROWS * DEPTH, DEPTH, 1)
    result = multiply(x, place, None, 1.0, weights, channels, ROWS, DEPTH, STEP, PRECISION)
    if row_scales is not None:
        result *= tl.load(row_scales + matrix * ROWS + channels, channels < ROWS, 0.0)[None, :]
    store_tokens(out, place, channels, ROWS, result)


@triton.jit
def locate_tile(
    program,
    sizes,
    image_tiles,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program's `place`, the 64-bit index of its matrix, its channels, its level's size."""
    program, block = split_index(program, SIZE, COLUMNS)
    tile, head = program // HEADS, program % HEADS
    image = tile // reveal(image_tiles)
    level, start, height, width, first = level_of_tile(sizes, tile % reveal(image_tiles), TOKENS)
    cells = first + tl.arange(0, TOKENS)
    matrix = (image.to(tl.int64) * (len(sizes) // 2) + level) * HEADS + head
    place = (image, head, start + cells, cells < height * width)
    return place, matrix, block * COLUMNS + tl.arange(0, COLUMNS), height * width


@triton.jit
def multiply(
    x,
    place,
    x_scales,
    x_factor,
    weights,
    channels,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A tile of `x` times `weights`, which is (pointer, output channels' stride, x's channels').

    Unless `x_scales` is None, each channel of `x` is first multiplied by it and by `x_factor`.
    """
    pointer, output_stride, depth_stride = weights
    result = tl.zeros((place[2].shape[0], channels.shape[0]), tl.float32)
    for first in range(0, DEPTH, STEP):
        depths = first + tl.arange(0, STEP)
        tile = load_tokens(x, place, depths, DEPTH)
        if x_scales is not None:
            scales = tl.load(x_scales + depths, depths < DEPTH, 0.0) * x_factor
            tile = narrow(tile.to(tl.float32) * scales[None, :], tile.dtype)
        offsets = depths[:, None] * depth_stride + channels[None, :] * output_stride
        mask = (depths < DEPTH)[:, None] & (channels < SIZE)[None, :]
        result = dot(tile, tl.load(pointer + offsets, mask, 0.0), result, PRECISION)
    return result


@triton.jit
def chunks_of(
    partials, matrix, sizes, chunk_tokens, image_chunks, HEADS: tl.constexpr, SIZE: tl.constexpr
):
    """The first partial sum of an (image, level, head), the step to the next, and their number."""
    levels = len(sizes) // 2
    image, level, head = matrix // HEADS // levels, matrix // HEADS % levels, matrix % HEADS
    first, count = tiles_of_level(sizes, level, reveal(chunk_tokens))
    chunk = image.to(tl.int64) * reveal(image_chunks) + first
    return partials + (chunk * HEADS + head) * SIZE, HEADS * SIZE, count


@triton.jit
def sum_chunks(chunks, offsets, mask):
    """The sum over `chunks_of` of the two-dimensional block at `offsets`."""
    pointer, step, count = chunks
    total = tl.zeros((CHUNKS_AT_ONCE, offsets.shape[0], offsets.shape[1]), tl.float32)
    for first in range(0, count, CHUNKS_AT_ONCE):
        index = first + tl.arange(0, CHUNKS_AT_ONCE)[:, None, None]
        pointers = pointer + index.to(tl.int64) * step + offsets[None, :, :]
        total += tl.load(pointers, (index < count) & mask[None, :, :], 0.0)
    return tl.sum(total, 0)


@triton.jit
def split_index(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Takes the number of a block of `SIZE` off the fast end of `index`."""
    blocks = (SIZE + BLOCK - 1) // BLOCK
    return index // blocks, index % blocks


@triton.jit
def matrix_offsets(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets = rows[:, None] * COLUMNS + columns[None, :]
    return offsets, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]


@triton.jit
def load_tokens(tensor, place, channels, SIZE: tl.constexpr):
    pointers, mask = _token_pointers(tensor, place, channels, SIZE)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_tokens(tensor, place, channels, SIZE: tl.constexpr, tile):
    pointers, mask = _token_pointers(tensor, place, channels, SIZE)
    store(pointers, tile, mask)


@triton.jit
def _token_pointers(tensor, place, channels, SIZE: tl.constexpr):
    image, head, tokens, valid = place
    first = tensor.data + image * stride(tensor, 0) + head * stride(tensor, 2)
    pointers = first + tokens[:, None] * stride(tensor, 1) + channels[None, :]
    return pointers, valid[:, None] & (channels < SIZE)[None, :]


@triton.jit
def scale_rows(
    matrices,
    scaled,
    scales,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Brings float32 rows into float16's range. A program takes some whole rows of one matrix."""
    matrix = (tl.program_id(0) // tl.cdiv(ROWS, BLOCK)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(ROWS, BLOCK) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    inside = (rows < ROWS) & (columns < COLUMNS)
    within = columns * ROWS + rows if TRANSPOSED else rows * COLUMNS + columns
    values = tl.load(matrices + matrix * (ROWS * COLUMNS) + within, inside, 0.0)
    largest = tl.maximum(tl.max(tl.abs(values), 1)[:, None], 1e-30)
    tl.store(scales + matrix * ROWS + rows, largest, rows < ROWS)
    store(scaled + (matrix * ROWS + rows) * COLUMNS + columns, values / largest, inside)
