"""Chooses tiles for dual-axial attention's Triton kernels, and launches them."""

from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.triton import (
    block_size,
    ceil_div,
    dot_precision,
    launch,
    opaque,
    pack_sizes,
    strided,
)
from unihead_ops._core.levels import level_shapes
from unihead_ops._core.passes import new_empty
from unihead_ops.ops.dual_axial_attention.call import BackwardCall, Call, outputs
from unihead_ops.ops.dual_axial_attention.kernels.attention import (
    dual_axial_backward_keys,
    dual_axial_backward_queries,
    dual_axial_forward,
)
from unihead_ops.ops.dual_axial_attention.kernels.cab import dual_axial_backward_values
from unihead_ops.ops.dual_axial_attention.launch import Gradients, Problem, run_backward
from unihead_ops.ops.dual_axial_attention.reference import CAB_TAPS

# The (OWN, STEP) of each kernel for 16-wide half-precision heads. Every program reads its whole
# group, so OWN is as large as the registers allow. STEP is small because rows are short, and the
# exponentials of a step's absent keys cost as much as any.
FORWARD_TILE = (64, 32)
QUERIES_TILE = (32, 32)
KEYS_TILE = (64, 16)
# The values' kernel keeps ten sums for each element of its tile, so the tile is small.
VALUES_RUN, VALUES_STEP, VALUES_CHANNELS = 128, 8, 64


def forward(backend: Backend, call: Call) -> tuple[Tensor, Tensor]:
    problem = Problem.of(call, call.q.dtype)
    out, logsumexp = outputs(call, new_empty)
    _launch_over_groups(
        dual_axial_forward,
        FORWARD_TILE,
        problem,
        _shared_arguments(problem),
        cab_taps=problem.cab_taps,
        cab_bias=None if call.cab_bias is None else call.cab_bias.contiguous(),
        out=strided(out),
        logsumexp=logsumexp,
    )
    return out, logsumexp


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    return run_backward(call, call.q.dtype, _differentiate)


def _differentiate(
    problem: Problem, logsumexp: Tensor, grad_out: Tensor, grads: Gradients, needs_cab: bool
) -> Tensor | None:
    shared = _shared_arguments(problem)
    shared.update(
        grad_out=strided(grad_out), logsumexp=logsumexp, delta=torch.empty_like(logsumexp)
    )
    grad_q, grad_k, grad_v = (None if grad is None else strided(grad) for grad in grads)
    axis_grad_v = None if grad_v is None else strided(grad_out.new_empty(grad_out.shape))

    if grad_q or grad_k:
        _launch_over_groups(
            dual_axial_backward_queries, QUERIES_TILE, problem, shared, grad_q=grad_q
        )
    if grad_k or grad_v:
        _launch_over_groups(
            dual_axial_backward_keys,
            KEYS_TILE,
            problem,
            shared,
            grad_k=grad_k,
            axis_grad_v=axis_grad_v,
        )
    if not (grad_v or needs_cab):
        return None

    batch, tokens, heads, head_size = problem.v.shape
    runs, channels = batch * ceil_div(tokens, VALUES_RUN), heads * head_size
    cab_shares = logsumexp.new_empty(runs, 2, CAB_TAPS + 1, channels) if needs_cab else None
    launch(
        dual_axial_backward_values,
        runs * ceil_div(channels, VALUES_CHANNELS),
        grad_out.device,
        v=shared["v"],
        cab_taps=problem.cab_taps,
        grad_out=shared["grad_out"],
        axis_grad_v=axis_grad_v,
        grad_v=grad_v,
        cab_shares=cab_shares,
        sizes=shared["sizes"],
        image_tokens=opaque(tokens),
        HEADS=heads,
        HEAD_SIZE=head_size,
        RUN=VALUES_RUN,
        STEP=VALUES_STEP,
        CHANNELS=VALUES_CHANNELS,
        num_stages=1,
    )
    return cab_shares


def _shared_arguments(problem: Problem) -> dict[str, Any]:
    _, tokens, heads, head_size = problem.v.shape
    channel_block = block_size(head_size)
    head_block = block_size(heads, 1, max(64 // channel_block, 1))
    return {
        "q": strided(problem.q),
        "k": strided(problem.k),
        "v": strided(problem.v),
        "scale": problem.scale,
        "sizes": pack_sizes(problem.sizes),
        "image_tokens": opaque(tokens),
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "STRIPE": problem.stripe,
        "HEAD_BLOCK": head_block,
        "CHANNEL_BLOCK": channel_block,
        "PRECISION": dot_precision(problem.v.dtype),
        "num_warps": head_block,
        "num_stages": 3 if channel_block * problem.v.element_size() <= 32 else 2,
    }


def _launch_over_groups(
    kernel: Any, tile: tuple[int, int], problem: Problem, shared: dict[str, Any], **arguments: Any
) -> None:
    # A warp holds one head's tiles in registers, so wider heads or numbers get fewer positions.
    widening = shared["CHANNEL_BLOCK"] * problem.v.element_size() // 32
    if shared["HEAD_SIZE"] % 8:  # Then every element needs its own pointer.
        widening *= 4
    own, step = (max(size // widening, 16) for size in tile)
    stripe = problem.stripe
    image_blocks = sum(
        ceil_div(lines, stripe) * ceil_div(min(lines, stripe) * line_length, own)
        for shape in level_shapes(problem.sizes)
        for lines, line_length in (shape, shape[::-1])
    )
    head_blocks = ceil_div(shared["HEADS"], shared["HEAD_BLOCK"])
    launch(
        kernel,
        len(problem.v) * image_blocks * head_blocks,
        problem.v.device,
        **shared,
        **arguments,
        image_blocks=opaque(image_blocks),
        OWN=own,
        STEP=step,
    )
