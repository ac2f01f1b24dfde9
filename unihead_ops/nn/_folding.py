"""Describes a block's layers to `fold_layers`, which moves work from the tokens to the weights.

A norm's scale and shift fold into the layer that follows it, and the layers of two streams are
joined, so that one launch serves both.
"""

from collections.abc import Sequence
from typing import Any

import torch

from unihead_ops._core.levels import level_tokens
from unihead_ops.ops.tower.fold_layers import Stack
from unihead_ops.ops.tower.fold_layers.call import BIASED, NORMED, RUNNING

# For C channels, folding a pair's attention saves 3·C² multiply-adds a token, and costs 10·C³ a
# level in small float32 multiplications, which run at a lower rate.
_PAYS_FROM_TOKENS_PER_CHANNEL = 5
# With very few tokens a query's length can be near zero, where the Gram matrix has no digits left.
_ACCURATE_FROM_TOKENS = 16


def joined(layers: Sequence[Any], flags: int = 0) -> Stack:
    """Layers that each have a weight and a bias."""
    return Stack(flags | BIASED, [[layer.weight, layer.bias] for layer in layers])


def after_norms(norms: Sequence[Any], layers: Sequence[Any], flags: int = 0) -> Stack:
    """Each `layer(norm(x))`, for `x` that is already normal."""
    pairs = zip(layers, norms, strict=True)
    if layers[0].bias is None:
        return Stack(flags | NORMED, [[x.weight, norm.weight, norm.bias] for x, norm in pairs])
    tensors = [[x.weight, x.bias, norm.weight, norm.bias] for x, norm in pairs]
    return Stack(flags | NORMED | BIASED, tensors)


def batch_norms(norms: Sequence[Any]) -> Stack:
    """Their scales and shifts, which in inference take in the running values."""
    if norms[0].training:
        return joined(norms)
    running = [value for norm in norms for value in (norm.running_var, norm.running_mean)]
    if torch.is_grad_enabled():  # A step in training mode may change them before the backward pass.
        running = list(torch.stack(running).unbind())
    tensors = [[x.weight, x.bias, *running[2 * i : 2 * i + 2]] for i, x in enumerate(norms)]
    return Stack(BIASED | RUNNING, tensors, norms[0].eps)


def attention_should_fold(sizes: list[int], channels: int) -> bool:
    """Whether the pyramid is large enough. A symbolic size counts as large, and gets no guard."""
    counts = level_tokens(sizes)
    too_small = [count < _ACCURATE_FROM_TOKENS for count in counts]
    too_small.append(sum(counts) < _PAYS_FROM_TOKENS_PER_CHANNEL * channels * len(counts))
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        too_small = [statically_known_true(condition) for condition in too_small]
    return not any(too_small)
