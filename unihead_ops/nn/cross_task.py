"""The cross-task interaction transformer (CIT), in which one task's stream reads the other's.

In the fused form, tokens are `(B, S, streams, C)`. A pair of blocks is two streams, which go
through each step together, with their parameters side by side. So the two must agree in every
setting that a launch takes only once.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from unihead_ops._core.checks import check_shape
from unihead_ops._core.levels import level_sizes, to_levels, to_tokens
from unihead_ops._core.tensors import autocast
from unihead_ops._core.torch_private import layers_of
from unihead_ops.nn._checks import check_count, check_maps
from unihead_ops.nn._folding import after_norms, attention_should_fold, joined
from unihead_ops.nn._layers import (
    FeedForward,
    ResidualSum,
    feed_forward_stacks,
    fused_feed_forward,
    is_feed_forward,
    new_linear,
)
from unihead_ops.nn._recognition import (
    are_distinct,
    call_can_fuse,
    is_layer_norm,
    is_linear,
    is_stock,
)
from unihead_ops.nn.locality import LocalityBlock, LocalityForm, fused_locality, locality_stacks
from unihead_ops.ops.channel_attention import channel_attention_levels
from unihead_ops.ops.tower.attention_matrices import attention_matrices
from unihead_ops.ops.tower.fold_layers import Layer, Stack, fold_layers
from unihead_ops.ops.tower.fold_layers.call import CENTRE, CENTRED, NARROW, STACKED
from unihead_ops.ops.tower.layer_norm import add_layer_norm
from unihead_ops.ops.tower.level_matmul import level_gram, level_linear
from unihead_ops.ops.tower.linear import linear

HEADS = 2
EXPANSION = 2  # Of the feed-forward layer.


class CrossTaskAttention(nn.Module):
    """Channel attention whose queries come from the other stream, and keys and values from both."""

    temperature: Tensor

    def __init__(self, channels: int, *, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.own_norm = nn.LayerNorm(channels)
        self.other_norm = nn.LayerNorm(channels)
        self.query = new_linear(channels, channels, bias=False)
        # Each gives half of every head's keys and values: (key or value, head, half a head).
        self.own_key_value = new_linear(channels, channels, bias=False)
        self.other_key_value = new_linear(channels, channels, bias=False)
        self.project = new_linear(channels, channels)
        if normalize:
            self.temperature = nn.Parameter(torch.ones(HEADS))
        else:
            self.register_buffer("temperature", torch.full((HEADS,), (channels // HEADS) ** -0.5))

    def forward(self, own: Tensor, other: Tensor, sizes: list[int]) -> Tensor:
        own, other = self.own_norm(own), self.other_norm(other)
        projections = self.query(other), self.own_key_value(own), self.other_key_value(other)
        return self.project(self.attend(*projections, sizes))

    def recognises_itself(self, channels: int) -> bool:
        layers = layers_of(self)
        own_norm, other_norm = layers.get("own_norm"), layers.get("other_norm")
        return (
            is_layer_norm(own_norm, channels)
            and is_layer_norm(other_norm, channels)
            and own_norm.eps == other_norm.eps
            and is_linear(layers.get("query"), channels, channels, bias=False)
            and is_linear(layers.get("own_key_value"), channels, channels, bias=False)
            and is_linear(layers.get("other_key_value"), channels, channels, bias=False)
            and is_linear(layers.get("project"), channels, channels)
            and self.temperature.shape == (HEADS,)
            and "attend" not in self.__dict__  # Folding skips it.
        )

    def fused(self, own: Tensor, other: Tensor, sizes: list[int]) -> Tensor:
        """`forward`, from tokens that are already normalised."""
        stacks = {
            "query": after_norms([self.other_norm], [self.query], NARROW),
            "own": after_norms([self.own_norm], [self.own_key_value], NARROW),
            "other": after_norms([self.other_norm], [self.other_key_value], NARROW),
            "project": joined([self.project], NARROW),
        }
        layers = fold_layers(own, stacks)
        query = linear(other, *layers["query"])
        key_values = linear(own, *layers["own"]), linear(other, *layers["other"])
        return linear(self.attend(query, *key_values, sizes), *layers["project"])

    def attend(self, query: Tensor, own: Tensor, other: Tensor, sizes: list[int]) -> Tensor:
        """The attention between three projections of the tokens, each `(B, S, C)`."""
        halves = [key_value.unflatten(-1, (2, HEADS, -1)) for key_value in (own, other)]
        key, value = torch.cat(halves, dim=-1).unbind(2)
        query = query.unflatten(-1, (HEADS, -1))
        return channel_attention_levels(
            query, key, value, self.temperature, sizes, normalize=self.normalize
        ).flatten(2)


class CrossTaskTransformer(nn.Module):
    """Cross-task channel attention, a locality block and a feed-forward layer.

    Takes its `own` and the `other` stream, both `(B, C, H, W)`, and returns the new `own`.

    Args:
        channels: a multiple of 4. There are two heads.
        cross_task: False gives self-attention, with the same parameters: `other` is ignored.
        normalize: whether queries and keys have unit length and a learnt temperature, as
            released. False gives the paper's Equation 6, with a fixed scale of 1/√d.
        locality: "released", "paper" for the paper's Equation 7, or None for no locality block.
        final_norm: whether to end with one more LayerNorm, as RepPoints does.
    """

    def __init__(
        self,
        channels: int = 256,
        *,
        cross_task: bool = True,
        normalize: bool = True,
        locality: LocalityForm | None = "released",
        final_norm: bool = False,
    ) -> None:
        super().__init__()
        check_count("channels", channels, least=1, multiple_of=2 * HEADS)
        if locality not in ("released", "paper", None):
            raise ValueError(f"locality is {locality!r}; expected 'released', 'paper' or None")
        self.channels = channels
        self.cross_task = cross_task
        self.attention = CrossTaskAttention(channels, normalize=normalize)
        self.locality = LocalityBlock(channels, locality) if locality else None
        self.feed_forward = FeedForward(channels, EXPANSION * channels)
        self.final_norm = nn.LayerNorm(channels) if final_norm else None

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        check_maps({"own": own, "other": other}, self.channels)
        check_shape("other", other, own.shape)
        if call_can_fuse([own]) and self.recognises_itself() and have_own_statistics([self]):
            return self._fused(own, other)
        return self._plain(own, other)

    def _plain(self, own: Tensor, other: Tensor) -> Tensor:
        sizes = list(own.shape[2:])
        x, y = (m.permute(0, 2, 3, 1).flatten(1, 2) for m in (own, other))
        x = (x + self.attention(x, y if self.cross_task else x, sizes)).unflatten(1, sizes)
        if self.locality is not None:
            x = x + self.locality(x)
        x = x + self.feed_forward(x)
        if self.final_norm is not None:
            x = self.final_norm(x)
        return x.permute(0, 3, 1, 2)

    def recognises_itself(self) -> bool:
        """Whether every layer that the fused form skips is still what `__init__` could make."""
        layers, channels = layers_of(self), self.channels
        attention, locality, final_norm = layers.get("attention"), self.locality, self.final_norm
        return (
            is_stock(attention, CrossTaskAttention)
            and attention.recognises_itself(channels)
            and (
                locality is None
                or (is_stock(locality, LocalityBlock) and locality.recognises_itself(channels))
            )
            and is_feed_forward(layers.get("feed_forward"), channels, EXPANSION * channels)
            and (final_norm is None or is_layer_norm(final_norm, channels))
        )

    def _fused(self, own: Tensor, other: Tensor) -> Tensor:
        sizes, eps = level_sizes([own]), self.attention.own_norm.eps
        x, normal = add_layer_norm(autocast(to_tokens([own])).contiguous(), None, eps=eps)
        other_normal = normal
        if self.cross_task:
            _, other_normal = add_layer_norm(to_tokens([other]).to(x.dtype), None, eps=eps)
        branch = self.attention.fused(normal, other_normal, sizes)
        layers = fold_layers(x, _stacks_after_attention([self]))
        tokens = _after_attention(
            [self], layers, ResidualSum(x[:, :, None], branch[:, :, None]), sizes
        )
        return to_levels(tokens.squeeze(2).to(own.dtype), sizes)[0]

    def extra_repr(self) -> str:
        return f"cross_task={self.cross_task}, normalize={self.attention.normalize}"


def is_pair(first: object, second: object, channels: int) -> bool:
    """Whether two blocks can go through `fused_pair`."""
    return (
        is_stock(first, CrossTaskTransformer)
        and is_stock(second, CrossTaskTransformer)
        and first.channels == second.channels == channels
        and first.recognises_itself()
        and second.recognises_itself()
        and _launch_settings(first) == _launch_settings(second)
    )


def _launch_settings(block: CrossTaskTransformer) -> list[object]:
    layers = layers_of(block)
    attention = layers["attention"]
    locality, final_norm = layers.get("locality"), layers.get("final_norm")
    return [
        block.cross_task,
        attention.normalize,
        layers_of(attention)["own_norm"].eps,
        None if locality is None else locality.launch_settings(),
        layers_of(layers["feed_forward"])["norm"].eps,
        None if final_norm is None else final_norm.eps,
    ]


def have_own_statistics(blocks: Sequence[CrossTaskTransformer]) -> bool:
    """Whether no two BatchNorms of these recognised blocks share a buffer.

    The plain form takes each level through all the norms, and the fused form takes each norm
    through all the levels. A shared running average would tell the two orders apart.
    """
    localities = [layers_of(block).get("locality") for block in blocks]
    return are_distinct(
        [x for block in localities if block is not None for x in block.statistics()]
    )


def fused_pair(pair: Sequence[CrossTaskTransformer], x: Tensor, sizes: list[int]) -> Tensor:
    """Both blocks on all levels at once, as `(B, S, 2, C)` tokens."""
    first, attentions = pair[0], [block.attention for block in pair]
    eps, stacks = first.attention.own_norm.eps, _stacks_after_attention(pair)
    if first.cross_task and attention_should_fold(sizes, first.channels):
        layers = fold_layers(x, stacks | _attention_stacks(*attentions))
        residual, normal = add_layer_norm(x, None, eps=eps, centre=CENTRE)
        branch = _folded_attention(layers, normal, sizes, first.attention.normalize)
    else:
        layers = fold_layers(x, stacks)
        residual, normal = add_layer_norm(x, None, eps=eps)
        owns = normal.unbind(2)
        streams = zip(attentions, owns, owns[::-1] if first.cross_task else owns, strict=True)
        branch = torch.stack([layer.fused(own, other, sizes) for layer, own, other in streams], 2)
    return _after_attention(pair, layers, ResidualSum(residual, branch), sizes)


def _attention_stacks(first: CrossTaskAttention, second: CrossTaskAttention) -> dict[str, Stack]:
    """Each block's layers, and its keys' and values' in the order of the streams that they read."""
    norms = first.own_norm, first.other_norm, second.other_norm, second.own_norm
    layers = (
        first.own_key_value,
        first.other_key_value,
        second.other_key_value,
        second.own_key_value,
    )
    return {
        "queries": after_norms(norms[1:3], [first.query, second.query], CENTRED | STACKED),
        "key_values": after_norms(norms, layers, CENTRED | STACKED),
        "temperature": Stack(STACKED, [[first.temperature], [second.temperature]]),
        "project": joined([first.project, second.project], STACKED),
    }


def _folded_attention(
    layers: Mapping[str, Layer], normal: Tensor, sizes: list[int], normalize: bool
) -> Tensor:
    """Both blocks' attention branches, without forming a query, a key or a value."""
    tokens = normal.flatten(2)
    matrices = attention_matrices(
        level_gram(tokens, sizes),
        layers["queries"].weight,
        layers["key_values"].weight,
        layers["temperature"].weight,
        *layers["project"],
        normalize=normalize,
    )
    return level_linear(tokens, matrices, sizes).view_as(normal)


def _stacks_after_attention(blocks: Sequence[CrossTaskTransformer]) -> dict[str, Stack]:
    stacks = feed_forward_stacks([block.feed_forward for block in blocks])
    if localities := [block.locality for block in blocks if block.locality is not None]:
        stacks |= locality_stacks(localities)
    if norms := [block.final_norm for block in blocks if block.final_norm is not None]:
        stacks["final_norm"] = joined(norms, NARROW | STACKED)
    return stacks


def _after_attention(
    blocks: Sequence[CrossTaskTransformer],
    layers: Mapping[str, Layer],
    x: ResidualSum,
    sizes: list[int],
) -> Tensor:
    first = blocks[0]
    if localities := [block.locality for block in blocks if block.locality is not None]:
        x = fused_locality(localities, layers, x, sizes)
    tokens = fused_feed_forward(first.feed_forward, layers, x)
    if first.final_norm is not None:
        _, normal = add_layer_norm(tokens, None, eps=first.final_norm.eps)
        scale, shift = layers["final_norm"]
        tokens = torch.addcmul(shift, normal, scale).to(normal.dtype)
    return tokens
