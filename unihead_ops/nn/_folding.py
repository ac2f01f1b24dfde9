"""Moves work from the tokens to the weights, where there is far less of it.

A LayerNorm's scale and shift fold into the linear layer that follows it. And for a pair of CIT
blocks, the whole attention branch folds into one matrix for each image and level. With `Z` the two
normalised streams side by side, `qᵀk = W_q (ZᵀZ) W_kᵀ`, so one Gram matrix gives both blocks'
attention weights, and the lengths of their queries and keys, without forming a query or a key.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from unihead_ops._core.levels import level_tokens
from unihead_ops._core.tensors import rounds_float32_products
from unihead_ops.ops.channel_attention.reference import NORM_FLOOR
from unihead_ops.ops.tower.level_matmul import level_gram, level_linear

if TYPE_CHECKING:
    from unihead_ops.nn.cross_task import CrossTaskAttention

# The folded attention wants tokens whose channels have this mean, not zero. A token's own mean then
# serves as the constant that a bias multiplies, so no matrix needs an extra row or column.
CENTRE = 0.25

# For C channels, folding a pair saves 3·C² multiply-adds a token, and costs 10·C³ a level in small
# float32 products, which run at a lower rate.
_PAYS_FROM_TOKENS_PER_CHANNEL = 5
# With very few tokens a query's length can be near zero, where the Gram matrix has no digits left.
_ACCURATE_FROM_TOKENS = 16


def stacked(modules: Sequence[nn.Module], name: str) -> Tensor:
    """The modules' parameters of one name, along a new first axis."""
    tensors = [getattr(module, name) for module in modules]
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def fold_norms(norms: Sequence[nn.LayerNorm], layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor]:
    """The stacked weights and biases of each `layer(norm(x))`, for `x` that is already normal."""
    weight = stacked(layers, "weight")
    bias = (weight * stacked(norms, "bias")[:, None]).sum(-1)
    if layers[0].bias is not None:
        bias = bias + stacked(layers, "bias")
    return weight * stacked(norms, "weight")[:, None], bias


def attention_should_fold(sizes: list[int], channels: int) -> bool:
    """Whether the pyramid is large enough. A symbolic size counts as large, and gets no guard."""
    counts = level_tokens(sizes)
    too_small = [count < _ACCURATE_FROM_TOKENS for count in counts]
    too_small.append(sum(counts) < _PAYS_FROM_TOKENS_PER_CHANNEL * channels * len(counts))
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        too_small = [statically_known_true(condition) for condition in too_small]
    return not any(too_small)


def folded_attention(
    pair: Sequence[CrossTaskAttention], normal: Tensor, sizes: list[int]
) -> Tensor:
    """Both blocks' attention branches, from `(B, S, 2, C)` tokens normalised around `CENTRE`."""
    tokens, device = normal.flatten(2), normal.device.type
    gram = level_gram(tokens, sizes)
    # The lengths are small differences of the Gram matrix's entries, so they need all of float32.
    # A compiled backward pass runs under the caller's autocast, which spares only float64.
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    at_risk = rounds_float32_products(device) or (is_autocast and torch.compiler.is_compiling())
    with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
        precise = (gram.double() if at_risk else gram).flatten(0, 1)
        matrices = _attention_matrices(pair, precise, torch.finfo(gram.dtype).eps).to(gram.dtype)
    return level_linear(tokens, matrices.view(gram.shape), sizes).view(normal.shape)


def _attention_matrices(pair: Sequence[CrossTaskAttention], gram: Tensor, eps: float) -> Tensor:
    """From `(n, 2C, 2C)` Gram matrices, accurate to `eps`, the matrices that give the branches.

    The indices below are n: image and level; s: the stream that is read; r: a block, numbered by
    the stream that gives its queries, which is not its own; h: head; i: a head's query; j: one of
    the keys and values that a stream gives a head; c, d, o: channels.
    """
    blocks = pair[1], pair[0]
    channels, heads = gram.shape[-1] // 2, len(pair[0].temperature)
    weights = _stream_weights(blocks).to(gram.dtype)
    queries = weights[:, 0]
    keys, values = weights[:, 1:].unflatten(2, (2, heads, -1)).unbind(2)  # Each is (s, r, h, j, c).
    gram = gram.view(-1, 2, channels, 2, channels)

    queries_gram = torch.einsum("ric,nrcsd->nrisd", queries, gram)
    scores = torch.einsum("nrhisc,srhjc->nrhisj", queries_gram.unflatten(2, (heads, -1)), keys)
    if pair[0].normalize:
        within = gram.diagonal(dim1=1, dim2=3).movedim(-1, 1)  # (n, s, c, d)
        key_rows = keys.flatten(1, 3)
        queries_within = queries_gram.diagonal(dim1=1, dim2=3).movedim(-1, 1)
        keys_within = torch.einsum("sic,nscd->nsid", key_rows, within)
        noise = eps * within.detach().diagonal(dim1=2, dim2=3).mean(-1, keepdim=True)
        of_queries = _inverse_lengths(queries, queries_within, noise).unflatten(2, (heads, -1))
        of_keys = _inverse_lengths(key_rows, keys_within, noise).unflatten(2, (2, heads, -1))
        scores = (
            scores * of_queries[..., None, None] * of_keys.permute(0, 2, 3, 1, 4)[:, :, :, None]
        )
    temperature = stacked(blocks, "temperature").to(gram.dtype)
    attention = (scores.flatten(-2) * temperature[..., None, None]).softmax(-1).view(scores.shape)

    outputs = [block.project for block in blocks]
    project = stacked(outputs, "weight").to(gram.dtype).unflatten(2, (heads, -1))
    mixed = torch.einsum("rohi,nrhisj->nrohsj", project, attention)
    matrices = torch.einsum("nrohsj,srhjc->nrosc", mixed, values)
    bias = stacked(outputs, "bias").to(gram.dtype) / (2 * channels * CENTRE)
    return (matrices + bias[..., None, None]).flip(1).reshape(-1, 2 * channels, 2 * channels)


def _stream_weights(blocks: Sequence[CrossTaskAttention]) -> Tensor:
    """`(s, 3, C, C)`: what each stream is multiplied by, with the norms and their shifts folded in.

    The three give block s's queries, block 0's keys and values, and block 1's.
    """
    first, second = blocks
    norms, layers = zip(
        (first.other_norm, first.query),
        (first.other_norm, first.other_key_value),
        (second.own_norm, second.own_key_value),
        (second.other_norm, second.query),
        (first.own_norm, first.own_key_value),
        (second.other_norm, second.other_key_value),
        strict=True,
    )
    weight, bias = fold_norms(norms, layers)
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    # A row's mean meets only the tokens' mean. So take it out, and put the bias in its place.
    row_mean = bias.to(weight.dtype) / (weight.shape[-1] * CENTRE) - weight.mean(-1)
    return (weight + row_mean[..., None]).unflatten(0, (2, 3))


def _inverse_lengths(rows: Tensor, rows_gram: Tensor, gram_noise: Tensor) -> Tensor:
    """`1 / √(w G wᵀ)` for each row `w`, where no square counts as less than its rounding error."""
    rounding = gram_noise * rows.detach().square().sum(-1)
    return (rows_gram * rows).sum(-1).clamp(min=rounding + NORM_FLOOR**2).rsqrt()
