"""Chooses tiles for channel attention's Triton kernels, and launches them: three in each pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_gradients
from unihead_ops._backends.triton import (
    block_size,
    ceil_div,
    count_tiles,
    dot_precision,
    launch,
    opaque,
    pack_sizes,
    strided,
)
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.tensors import dense
from unihead_ops.ops.channel_attention.call import (
    BackwardCall,
    Call,
    for_kernels,
    matrices_shape,
    statistics_shape,
)
from unihead_ops.ops.channel_attention.kernels.matmul import (
    apply_level_matrices,
    partial_grams,
    scale_rows,
    sum_partial_grams,
)
from unihead_ops.ops.channel_attention.kernels.softmax import (
    KEY_PULLS,
    TEMPERATURE_GRAD,
    channel_softmax,
    channel_softmax_backward,
    channel_token_gradients,
)

# Chunks are sized to give each multiprocessor of an H100 one Gram tile. Shorter ones would write
# nearly as much as they read, and longer ones would lose precision.
GRAM_PROGRAMS = 132
SHORTEST_CHUNK, LONGEST_CHUNK = 256, 4096
SOFTMAX_ELEMENTS = 1024


def forward(backend: Backend, call: Call) -> tuple[Tensor, Tensor]:
    problem = for_kernels(call, call.v.dtype)
    q, k, v, _, sizes, normalize = problem
    partials, chunking = _partial_grams(q, k, sizes, squares=normalize)
    statistics = partials.new_empty(statistics_shape(problem))
    weights = v.new_empty(matrices_shape(problem))
    _launch_over_rows(channel_softmax, problem, statistics, weights, partials=partials, **chunking)
    return apply_matrices(v, weights, sizes), statistics


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    problem, needs = for_kernels(call, call.v.dtype), call.needs
    grad_out, statistics = call.grad_out, call.statistics.contiguous()
    q, k, v, _, sizes, _ = problem
    needs_q, needs_k, _, needs_temperature = needs
    partials, chunking = None, {"sizes": None, "chunk_tokens": None, "image_chunks": None}
    if needs_q or needs_k or needs_temperature:
        partials, chunking = _partial_grams(grad_out, v, sizes, squares=False)

    size, row_tiles = v.shape[3], _row_tiles(problem)
    term_rows = KEY_PULLS.value + ceil_div(size, row_tiles["ROWS"])
    weights, cosine_grads = (
        v.new_empty(matrices_shape(problem)),
        v.new_empty(matrices_shape(problem)),
    )
    terms = statistics.new_empty(*matrices_shape(problem)[:3], term_rows, size)
    shared = {"cosine_grads": cosine_grads, "terms": terms}
    _launch_over_rows(
        channel_softmax_backward,
        problem,
        statistics,
        weights,
        partials=partials,
        **shared,
        **chunking,
    )

    grads = new_gradients((q, k, v), needs[:3], v.dtype)
    if any(needs[:3]):
        grad_q, grad_k, grad_v = (None if grad is None else strided(grad) for grad in grads)
        _launch_over_tiles(
            channel_token_gradients,
            v,
            size,
            sizes,
            programs_per_tile=3,
            widest=64,  # Its epilogue holds a second tile, and two programs should share an SM.
            q=strided(q),
            k=strided(k),
            grad_out=strided(grad_out),
            weights=weights,
            grad_q=grad_q,
            grad_k=grad_k,
            grad_v=grad_v,
            **shared,
            **row_tiles,
        )
    shares = terms.select(3, TEMPERATURE_GRAD.value)
    grads.append(shares.sum((0, 1, 3)) if needs_temperature else None)
    return finish_gradients(grads, (q, k, v, call.temperature))


def level_grams(a: Tensor, b: Tensor, sizes: Sequence[int]) -> Tensor:
    """Each level's aᵀb in float32, `(B, levels, heads, I, J)`, from `(B, S, heads, I or J)`."""
    partials, chunking = _partial_grams(a, b, sizes, squares=False)
    batch, _, heads, rows, columns = partials.shape
    grams = partials.new_empty(batch, len(sizes) // 2, heads, rows, columns)
    block = 256
    launch(
        sum_partial_grams,
        grams.shape[:3].numel() * ceil_div(rows * columns, block),
        a.device,
        partials=partials,
        grams=grams,
        **chunking,
        HEADS=heads,
        SIZE=rows * columns,
        BLOCK=block,
    )
    return grams


def apply_matrices(x: Tensor, matrices: Tensor, sizes: Sequence[int]) -> Tensor:
    """Multiplies each token of `(B, S, heads, J)` by its own of `(B, levels, heads, I, J)`.

    The matrices may be float32 beside half-precision tokens, and then of any magnitude.
    """
    row_scales = None
    if x.dtype == torch.float16 and matrices.dtype != x.dtype:
        matrices, row_scales = _scaled_to_float16(matrices)
    rows, depth = matrices.shape[3:]
    out = x.new_empty(*x.shape[:3], rows)
    _launch_over_tiles(
        apply_level_matrices,
        x,
        rows,
        sizes,
        x=strided(x),
        matrices=dense(matrices, x.dtype),
        row_scales=row_scales,
        out=strided(out),
        ROWS=rows,
        DEPTH=depth,
    )
    return out


def _scaled_to_float16(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over its largest magnitude, and those magnitudes."""
    rows, columns = matrices.shape[3:]
    is_transposed = not matrices.is_contiguous() and matrices.mT.is_contiguous()
    scaled = matrices.new_empty(matrices.shape, dtype=torch.float16)
    scales = matrices.new_empty(matrices.shape[:4])
    width = block_size(columns)
    block = block_size(rows, 1, max(8192 // width, 1))
    launch(
        scale_rows,
        scales.numel() // rows * ceil_div(rows, block),
        matrices.device,
        matrices=matrices if is_transposed else matrices.contiguous(),
        scaled=scaled,
        scales=scales,
        ROWS=rows,
        COLUMNS=columns,
        TRANSPOSED=is_transposed,
        BLOCK=block,
        WIDTH=width,
        num_warps=8,
    )
    return scaled, scales


def _partial_grams(
    a: Tensor, b: Tensor, sizes: Sequence[int], squares: bool
) -> tuple[Tensor, dict[str, Any]]:
    """The partial sums, and the kernel arguments that say which belong to which level."""
    batch, tokens, heads, rows = a.shape
    columns, is_half = b.shape[3], a.element_size() == 2
    row_block, column_block = (block_size(n, 16, 128 if is_half else 64) for n in (rows, columns))
    blocks = ceil_div(rows, row_block) * ceil_div(columns, column_block)
    step = 32 if is_half else 16
    chunk = ceil_div(batch * heads * blocks * tokens, GRAM_PROGRAMS * step) * step
    chunk = min(max(chunk, SHORTEST_CHUNK), LONGEST_CHUNK)
    chunks = count_tiles(sizes, chunk)
    chunking = {
        "sizes": pack_sizes(sizes),
        "chunk_tokens": opaque(chunk),
        "image_chunks": opaque(chunks),
    }
    partials = a.new_empty(batch, chunks, heads, rows + 2 * squares, columns, dtype=torch.float32)
    launch(
        partial_grams,
        batch * chunks * heads * blocks * (1 + squares),
        a.device,
        a=strided(a),
        b=strided(b),
        partials=partials,
        **chunking,
        HEADS=heads,
        ROWS=rows,
        COLUMNS=columns,
        SQUARES=int(squares),
        ROW_BLOCK=row_block,
        COLUMN_BLOCK=column_block,
        STEP=step,
        PRECISION=dot_precision(a.dtype),
        num_warps=8 if row_block == 128 else 4,
        num_stages=4,
    )
    return partials, chunking


def _row_tiles(problem: Call) -> dict[str, int]:
    size = problem.v.shape[3]
    width = block_size(size)
    rows = block_size(SOFTMAX_ELEMENTS // width, 1, 16) if width < SOFTMAX_ELEMENTS else 1
    return {"SIZE": size, "NORMALIZE": int(problem.normalize), "ROWS": rows, "WIDTH": width}


def _launch_over_rows(
    kernel: Any, problem: Call, statistics: Tensor, weights: Tensor, **arguments: Any
) -> None:
    batch, levels, heads, size, _ = weights.shape
    tiles = _row_tiles(problem)
    launch(
        kernel,
        batch * levels * heads * ceil_div(size, tiles["ROWS"]),
        weights.device,
        temperature=problem.temperature,
        statistics=statistics,
        weights=weights,
        **arguments,
        **tiles,
        HEADS=heads,
        num_warps=8,
    )


def _launch_over_tiles(
    kernel: Any,
    features: Tensor,
    out_size: int,
    sizes: Sequence[int],
    programs_per_tile: int = 1,
    widest: int = 128,
    **arguments: Any,
) -> None:
    batch, _, heads, depth = features.shape
    # Float32 tiles are twice the bytes, and are multiplied from registers.
    tokens, widest, step = (128, widest, 32) if features.element_size() == 2 else (64, 64, 16)
    columns, tiles = block_size(out_size, 16, widest), count_tiles(sizes, tokens)
    launch(
        kernel,
        batch * tiles * heads * ceil_div(out_size, columns) * programs_per_tile,
        features.device,
        **arguments,
        sizes=pack_sizes(sizes),
        image_tiles=opaque(tiles),
        HEADS=heads,
        TOKENS=tokens,
        COLUMNS=columns,
        STEP=block_size(depth, 16, step),
        PRECISION=dot_precision(features.dtype),
        num_warps=tokens // 16,
        num_stages=4,
    )
