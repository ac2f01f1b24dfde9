"""Dual-axial attention's Triton kernels: one launch each for both axes, all heads and all levels.

A program owns `OWN` positions of a group, as `tiles.py` describes, and walks the whole
group `STEP` positions at a time. Scores are in base 2 and never leave the registers.
`logsumexp` and `delta` are contiguous float32 `(B, S, 2, heads)`.

The backward pass recomputes the scores twice, once for each query and once for each key. So every
gradient has one writer, and there are no atomics.
"""

import triton
import triton.language as tl

from unihead_ops._backends.triton import LOG2_E, dot, fast_log2, narrow
from unihead_ops.ops.dual_axial_attention.kernels.cab import cab_tile
from unihead_ops.ops.dual_axial_attention.kernels.tiles import (
    load_by_head,
    locate,
    statistic_offsets,
    store_by_position,
    swap,
    tokens_at,
    transposed,
)


@triton.jit
def dual_axial_forward(
    q,
    k,
    v,
    cab_taps,
    cab_bias,
    out,
    logsumexp,
    scale,
    sizes,
    image_tokens,
    image_blocks,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STRIPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """An online softmax over the group's keys, and then the CAB."""
    lanes, group, length, positions = locate(
        sizes, image_blocks, HEADS, HEAD_SIZE, STRIPE, HEAD_BLOCK, CHANNEL_BLOCK, OWN
    )
    tokens, valid = tokens_at(group, positions, STRIPE), positions < length
    queries = load_by_head(q, lanes, tokens, valid)

    peak = tl.full((HEAD_BLOCK, OWN), -float("inf"), tl.float32)
    total = tl.zeros((HEAD_BLOCK, OWN), tl.float32)
    mixed = tl.zeros((HEAD_BLOCK, OWN, CHANNEL_BLOCK), tl.float32)
    for first in range(0, length, STEP):
        keys, values, present = _load_step(k, v, lanes, group, first, length, STRIPE, STEP)
        scores = _scores(queries, keys, present, scale, PRECISION)
        new_peak = tl.maximum(peak, tl.max(scores, axis=2))
        weights = tl.exp2(scores - new_peak[:, :, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=2)
        mixed = dot(narrow(weights, values.dtype), values, mixed * decay[:, :, None], PRECISION)
        peak = new_peak

    offsets, mask = statistic_offsets(lanes, tokens, valid, image_tokens, HEADS)
    tl.store(logsumexp + offsets, peak + fast_log2(total), mask)
    result = swap(mixed * (1 / total)[:, :, None])
    if cab_taps is not None:
        result += cab_tile(
            v, cab_taps, cab_bias, lanes, group, positions, valid, HEADS, HEAD_SIZE, STRIPE
        )
    store_by_position(out, lanes, tokens, valid, result)


@triton.jit
def dual_axial_backward_queries(
    q,
    k,
    v,
    grad_out,
    logsumexp,
    delta,
    grad_q,
    scale,
    sizes,
    image_tokens,
    image_blocks,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STRIPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`grad_q`, unless it is None, and the `delta` that the keys' gradient needs.

    With weights p and their gradients g, delta = Σ p·g and grad_q = scale · Σ p·(g - delta)·k.
    The output cannot give delta in advance, since it has the CAB in it. So one sweep gathers
    Σ p·g·k and Σ p·k apart. Any constant may be taken from g, and taking the query's own g keeps
    those two sums from cancelling when the values have much in common.
    """
    lanes, group, length, positions = locate(
        sizes, image_blocks, HEADS, HEAD_SIZE, STRIPE, HEAD_BLOCK, CHANNEL_BLOCK, OWN
    )
    tokens, valid = tokens_at(group, positions, STRIPE), positions < length
    queries = load_by_head(q, lanes, tokens, valid)
    grads = load_by_head(grad_out, lanes, tokens, valid)
    offsets, mask = statistic_offsets(lanes, tokens, valid, image_tokens, HEADS)
    normalizer = tl.load(logsumexp + offsets, mask, 0.0)
    own_values = load_by_head(v, lanes, tokens, valid)
    own_grad = tl.sum(grads.to(tl.float32) * own_values.to(tl.float32), axis=2)

    pull_sums = tl.zeros((HEAD_BLOCK, OWN, STEP), tl.float32)
    weight_sums = tl.zeros((HEAD_BLOCK, OWN, STEP), tl.float32)
    pulled_keys = tl.zeros((HEAD_BLOCK, OWN, CHANNEL_BLOCK), tl.float32)
    mean_key = tl.zeros((HEAD_BLOCK, OWN, CHANNEL_BLOCK), tl.float32)
    for first in range(0, length, STEP):
        keys, values, present = _load_step(k, v, lanes, group, first, length, STRIPE, STEP)
        scores = _scores(queries, keys, present, scale, PRECISION)
        weights = tl.exp2(scores - normalizer[:, :, None])
        pulls = weights * (dot(grads, transposed(values), None, PRECISION) - own_grad[:, :, None])
        pull_sums += pulls
        weight_sums += weights
        if grad_q is not None:
            pulled_keys = dot(narrow(pulls, keys.dtype), keys, pulled_keys, PRECISION)
            mean_key = dot(narrow(weights, keys.dtype), keys, mean_key, PRECISION)

    pull = tl.sum(pull_sums, axis=2)
    if queries.dtype == tl.float32:  # Only it can see that a large log-sum-exp was rounded.
        pull /= tl.sum(weight_sums, axis=2)
    tl.store(delta + offsets, own_grad + pull, mask)
    if grad_q is not None:
        result = (pulled_keys - pull[:, :, None] * mean_key) * _gradient_scale(scale, length)
        store_by_position(grad_q, lanes, tokens, valid, swap(result))


@triton.jit
def dual_axial_backward_keys(
    q,
    k,
    v,
    grad_out,
    logsumexp,
    delta,
    grad_k,
    axis_grad_v,
    scale,
    sizes,
    image_tokens,
    image_blocks,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STRIPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`grad_k`, and each axis's share of the values' gradient. Either may be None.

    Here the score tiles are (head, key, query).
    """
    lanes, group, length, positions = locate(
        sizes, image_blocks, HEADS, HEAD_SIZE, STRIPE, HEAD_BLOCK, CHANNEL_BLOCK, OWN
    )
    tokens, valid = tokens_at(group, positions, STRIPE), positions < length
    keys = load_by_head(k, lanes, tokens, valid)
    values = load_by_head(v, lanes, tokens, valid)

    key_sums = tl.zeros((HEAD_BLOCK, OWN, CHANNEL_BLOCK), tl.float32)
    value_sums = tl.zeros((HEAD_BLOCK, OWN, CHANNEL_BLOCK), tl.float32)
    for first in range(0, length, STEP):
        queries, grads, present = _load_step(q, grad_out, lanes, group, first, length, STRIPE, STEP)
        others = tokens_at(group, first + tl.arange(0, STEP), STRIPE)
        offsets, mask = statistic_offsets(lanes, others, present, image_tokens, HEADS)
        # An absent query is zero, and so is its gradient, so it adds nothing.
        normalizer = tl.load(logsumexp + offsets, mask, 0.0)
        scores = dot(keys, transposed(queries), None, PRECISION) * (scale * LOG2_E)
        weights = tl.exp2(scores - normalizer[:, None, :])
        if axis_grad_v is not None:
            value_sums = dot(narrow(weights, grads.dtype), grads, value_sums, PRECISION)
        if grad_k is not None:
            weight_grads = dot(values, transposed(grads), None, PRECISION)
            score_grads = weights * (weight_grads - tl.load(delta + offsets, mask, 0.0)[:, None, :])
            key_sums = dot(narrow(score_grads, queries.dtype), queries, key_sums, PRECISION)

    if axis_grad_v is not None:
        store_by_position(axis_grad_v, lanes, tokens, valid, swap(value_sums))
    if grad_k is not None:
        store_by_position(
            grad_k, lanes, tokens, valid, swap(key_sums * _gradient_scale(scale, length))
        )


@triton.jit
def _load_step(one, other, lanes, group, first, length, STRIPE: tl.constexpr, STEP: tl.constexpr):
    """Two tensors' tiles at the positions from `first` on, and which of those exist."""
    positions = first + tl.arange(0, STEP)
    tokens, present = tokens_at(group, positions, STRIPE), positions < length
    return (
        load_by_head(one, lanes, tokens, present),
        load_by_head(other, lanes, tokens, present),
        present,
    )


@triton.jit
def _gradient_scale(scale, length):
    """A lone token's weight is 1 whatever its score, so only rounding would be left."""
    return tl.where(length > 1, scale, 0.0)


@triton.jit
def _scores(queries, keys, present, scale, PRECISION: tl.constexpr):
    # Masking by addition shares one multiply-add with the scale.
    absent = tl.where(present, 0.0, -float("inf"))[None, None, :]
    return dot(queries, transposed(keys), None, PRECISION) * (scale * LOG2_E) + absent
