"""The tower's blocks on the fused operators, with every level in one buffer of tokens.

Tokens are `(B, S, streams, C)`. A pair of CIT blocks is two streams, which go through each step
together, with their parameters side by side. These functions read the modules' parameters, and
compute what the modules' own plain `forward` methods do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops._runtime import backend_for, runs_fused
from unihead_ops.nn import _folding
from unihead_ops.nn._folding import fold_norms, stacked
from unihead_ops.nn._layers import FeedForward, LevelBatchNorm
from unihead_ops.nn.deform_conv import ModulatedDeformConv2dPack
from unihead_ops.ops._levels import MAX_LEVELS, level_sizes, level_tokens, to_levels, to_tokens
from unihead_ops.ops._tensors import autocast, cast, wide_type
from unihead_ops.ops.depthwise import depthwise
from unihead_ops.ops.feed_forward import feed_forward
from unihead_ops.ops.layer_norm import add_layer_norm
from unihead_ops.ops.linear import linear

if TYPE_CHECKING:
    from unihead_ops.nn.cross_task import CrossTaskAttention, CrossTaskTransformer, LocalityBlock
    from unihead_ops.nn.dual_axial import DualAxialTransformer
    from unihead_ops.nn.unihead import UniHead

_STOCK_LAYERS = (nn.Conv2d, nn.LayerNorm, nn.Linear, nn.ModuleList)
# Fusing has a fixed cost, in Python and on the weights, of about two levels of the plain form.
CPU_FUSES_ONE_LEVEL_FROM_ELEMENTS = 1 << 16


class _Sum(NamedTuple):
    """Tokens as a residual sum that is still to be done, which the next norm does as it reads."""

    residual: Tensor
    branch: Tensor


def applies(module: nn.Module, levels: Sequence[Tensor]) -> bool:
    """Whether `module` can be fused, which skips the `forward` and the hooks of all its layers."""
    if not runs_fused(levels[0], needs="triton") or len(levels) > MAX_LEVELS:
        return False
    if len(levels) == 1 and _is_too_small(levels[0]):
        return False
    layers = list(module.children())
    norm_settings, batch_norm_settings = [], []
    while layers:
        layer = layers.pop()
        if not _is_stock(layer):
            return False
        if isinstance(layer, nn.LayerNorm):
            norm_settings.append(layer.eps)
        elif isinstance(layer, LevelBatchNorm):
            if layer.momentum is None or not layer.track_running_stats:
                return False
            batch_norm_settings.append((layer.training, layer.momentum, layer.eps))
        layers.extend([child for child in layer._modules.values() if child is not None])
    # Streams side by side share a launch, and so its settings.
    return levels[0].shape[0] > 0 and _all_equal(norm_settings) and _all_equal(batch_norm_settings)


def run_dat(block: DualAxialTransformer, x: Tensor) -> Tensor:
    sizes = level_sizes([x])
    tokens = _dat(block, _one_stream(to_tokens([x])), sizes)
    return to_levels(tokens.squeeze(2).to(x.dtype), sizes)[0]


def run_cit(block: CrossTaskTransformer, own: Tensor, other: Tensor) -> Tensor:
    sizes, eps = level_sizes([own]), block.attention.own_norm.eps
    x, normal = add_layer_norm(autocast(to_tokens([own])).contiguous(), None, eps=eps)
    other_normal = normal
    if block.cross_task:
        _, other_normal = add_layer_norm(to_tokens([other]).to(x.dtype), None, eps=eps)
    branch = _attention(block.attention, normal, other_normal, sizes)
    tokens = _after_attention([block], _Sum(x[:, :, None], branch[:, :, None]), sizes)
    return to_levels(tokens.squeeze(2).to(own.dtype), sizes)[0]


def run_tower(tower: UniHead, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    sizes = level_sizes(levels)
    tokens = _stems(tower, levels)
    x = _one_stream(tokens)
    for block in _members(tower.dat):
        x = _dat(block, x, sizes)
    x = _add_positions(tower, x, sizes)
    for pair in zip(_members(tower.class_cit), _members(tower.box_cit), strict=True):
        x = _cit_pair(pair, x, sizes)
    classes, boxes = x.to(tokens.dtype).unbind(2)
    return to_levels(classes, sizes), to_levels(boxes, sizes)


def _one_stream(tokens: Tensor) -> Tensor:
    return autocast(tokens).contiguous()[:, :, None]


def _stems(tower: UniHead, levels: Sequence[Tensor]) -> Tensor:
    if not tower.stems:
        return to_tokens(levels)
    for stem in tower.stems:
        if isinstance(stem, ModulatedDeformConv2dPack):
            tokens = stem.forward_levels(levels)
        else:
            tokens = to_tokens([stem(level) for level in levels])
        levels = to_levels(tokens, level_sizes(levels))
    return tokens


def _dat(block: DualAxialTransformer, x: Tensor, sizes: list[int]) -> Tensor:
    if block.stripe == 1:
        return _dat_on_whole_stripes(block, x, sizes)
    levels = to_levels(x.squeeze(2), sizes)
    padded = [block.pad(level) for level in levels]
    sizes = level_sizes(padded)
    tokens = _dat_on_whole_stripes(block, to_tokens(padded)[:, :, None], sizes)
    results = zip(to_levels(tokens.squeeze(2), sizes), levels, strict=True)
    return to_tokens([block.crop(new, *old.shape[2:]) for new, old in results])[:, :, None]


def _dat_on_whole_stripes(block: DualAxialTransformer, x: Tensor, sizes: list[int]) -> Tensor:
    residual, normal = add_layer_norm(x, None, eps=block.norm.eps)
    attended = block.attend(_normed_linear(normal.squeeze(2), block.norm, block.qkv), sizes)
    branch = linear(attended, block.project.weight, block.project.bias)
    return _feed_forward([block.feed_forward], _Sum(residual, branch[:, :, None]))


def _add_positions(tower: UniHead, x: Tensor, sizes: list[int]) -> Tensor:
    """Makes two streams of one. `x + conv(x)` is a convolution whose centre tap is one larger."""
    weight, bias = _side_by_side([tower.class_position, tower.box_position])
    centre = F.pad(weight.new_ones(1, 1, dtype=wide_type(weight)), [1, 1, 1, 1])
    return depthwise(x.squeeze(2), weight + centre, bias, sizes)[0].unflatten(2, (2, -1))


def _cit_pair(pair: Sequence[CrossTaskTransformer], x: Tensor, sizes: list[int]) -> Tensor:
    first, attentions = pair[0], [block.attention for block in pair]
    eps = first.attention.own_norm.eps
    if first.cross_task and _folding.attention_should_fold(sizes, first.channels):
        residual, normal = add_layer_norm(x, None, eps=eps, centre=_folding.CENTRE)
        branch = _folding.folded_attention(attentions, normal, sizes)
    else:
        residual, normal = add_layer_norm(x, None, eps=eps)
        owns = normal.unbind(2)
        streams = zip(attentions, owns, owns[::-1] if first.cross_task else owns, strict=True)
        branch = torch.stack([_attention(*stream, sizes) for stream in streams], dim=2)
    return _after_attention(pair, _Sum(residual, branch), sizes)


def _attention(layer: CrossTaskAttention, own: Tensor, other: Tensor, sizes: list[int]) -> Tensor:
    attended = layer.attend(
        _normed_linear(other, layer.other_norm, layer.query),
        _normed_linear(own, layer.own_norm, layer.own_key_value),
        _normed_linear(other, layer.other_norm, layer.other_key_value),
        sizes,
    )
    return linear(attended, layer.project.weight, layer.project.bias)


def _after_attention(blocks: Sequence[CrossTaskTransformer], x: _Sum, sizes: list[int]) -> Tensor:
    if localities := [block.locality for block in blocks if block.locality is not None]:
        x = _locality(localities, x, sizes)
    tokens = _feed_forward([block.feed_forward for block in blocks], x)
    if norms := [block.final_norm for block in blocks if block.final_norm is not None]:
        _, normal = add_layer_norm(tokens, None, eps=norms[0].eps)
        scale, shift = (cast(stacked(norms, name), normal.dtype) for name in ("weight", "bias"))
        tokens = torch.addcmul(shift, normal, scale).to(normal.dtype)
    return tokens


def _locality(blocks: Sequence[LocalityBlock], x: _Sum, sizes: list[int]) -> _Sum:
    """Each convolution applies the norm before it as it reads, and measures for the one after."""
    residual, normal = add_layer_norm(*x, eps=blocks[0].norm.eps)
    tokens, before = normal.flatten(2), _norm_arguments([block.norm for block in blocks])
    for index in range(len(blocks[0].convs)):
        convs = _side_by_side([block.convs[index] for block in blocks])
        link = partial(depthwise, tokens, *convs, sizes, **before)
        if index < len(blocks[0].batch_norms):
            norms = [_members(block.batch_norms)[index] for block in blocks]
            counts = [tokens.shape[0] * count for count in level_tokens(sizes)]
            tokens, moments = _run_with_batch_norm(link, norms, counts)
            before = _norm_arguments(norms, moments)
        else:
            tokens, before = link()[0], {}
    return _Sum(residual, tokens.view(residual.shape))


def _norm_arguments(norms: Sequence[nn.Module], moments: Tensor | None = None) -> dict[str, Any]:
    scale, shift = _side_by_side(norms)
    return {"moments": moments, "scale": scale, "shift": shift}


def _run_with_batch_norm(
    link: Callable[..., tuple[Tensor, ...]], norms: Sequence[LevelBatchNorm], counts: list[int]
) -> tuple[Tensor, Tensor]:
    """A link's activated output, and the moments that `norms` take for levels of these sizes."""
    first = norms[0]
    buffers = [norm.running_values()[kind] for kind in range(2) for norm in norms]
    running = torch.cat(buffers).view(2, -1)
    if not first.training:
        mean, variance = running.to(wide_type(running))
        moments = torch.stack([mean, (variance + first.eps).rsqrt()])
        return link(gelu=True)[0], moments[:, None].expand(-1, len(counts), -1)

    tokens, moments, running = link(
        gelu=True, running=running, momentum=first.momentum, eps=first.eps
    )
    steps = len([count for count in counts if count != 1])
    torch._foreach_copy_(buffers, running.view(len(buffers), -1).unbind())
    torch._foreach_add_([norm.get_buffer("num_batches_tracked") for norm in norms], steps)
    return tokens, moments


def _feed_forward(layers: Sequence[FeedForward], x: _Sum) -> Tensor:
    expand = fold_norms([layer.norm for layer in layers], [layer.expand for layer in layers])
    reduce = [stacked([layer.reduce for layer in layers], name) for name in ("weight", "bias")]
    return feed_forward(*x, *expand, *reduce, eps=layers[0].norm.eps)


def _normed_linear(normal: Tensor, norm: nn.LayerNorm, layer: nn.Linear) -> Tensor:
    weight, bias = fold_norms([norm], [layer])
    return linear(normal, weight.squeeze(0), bias.squeeze(0))


def _side_by_side(layers: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    """The weight and bias of per-channel layers, as those of one wider layer."""
    return stacked(layers, "weight").flatten(0, 1), stacked(layers, "bias").flatten()


def _members(modules: nn.ModuleList) -> list[Any]:
    """The same modules, which the type checker would otherwise know only as `nn.Module`."""
    return list(modules)


def _is_too_small(level: Tensor) -> bool:
    if torch.compiler.is_compiling() or not level.is_cpu or backend_for(level).is_gpu:
        return False
    return level.numel() < CPU_FUSES_ONE_LEVEL_FROM_ELEMENTS


def _is_stock(layer: nn.Module) -> bool:
    kind = type(layer)
    if layer._forward_pre_hooks or layer._forward_hooks or "forward" in layer.__dict__:
        return False
    if layer._backward_pre_hooks or layer._backward_hooks:
        return False
    return kind in _STOCK_LAYERS or kind.__module__.startswith("unihead_ops.nn.")


def _all_equal(values: list[Any]) -> bool:
    return values[1:] == values[:-1]
