"""The transformer's layers with fewer launches, for a GPU under autocast.

Autocast casts each weight and bias by itself, and each input once for every layer that reads it,
and autograd then casts each gradient back. That is a third of the launches. Here a whole stack's
weights are cast together, each input is cast once, and tokens are the rows of one matrix.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unihead_models.parts.recognition import compute_type, has_weights, may_fuse
from unihead_models.parts.transformer.geometry import TokenLayout
from unihead_models.parts.transformer.layers import DecoderLayer, EncoderLayer, _AddAndNorm
from unihead_ops._core.torch_private import layers_of, parameters_of
from unihead_ops.nn import MSDeformAttn
from unihead_ops.nn._recognition import is_stock
from unihead_ops.nn.linear import WideLinear

_Weights = tuple[Tensor, Tensor]
_PROJECTIONS = "value_proj", "sampling_offsets", "attention_weights", "output_proj"


class Stack:
    """Calls layers that share a `position` and a `memory`. With none, each reads its own input."""

    def __init__(self, position: Tensor, memory: Tensor | None, layout: TokenLayout) -> None:
        self._position, self._memory, self._layout = position, memory, layout

    def __call__(self, layer: nn.Module, x: Tensor, references: Tensor) -> Tensor:
        memory = x if self._memory is None else self._memory
        return layer(x, self._position, references, memory, self._layout)


def stack_of(
    layers: Iterable[nn.Module], position: Tensor, memory: Tensor | None, layout: TokenLayout
) -> Stack:
    """The fastest `Stack` that can run each of `layers`."""
    if position.is_cuda and torch.is_autocast_enabled("cuda") and may_fuse(position):
        layers = [*layers]
        if all(map(is_stock_layer, layers)):
            return FusedStack(layers, position, memory, layout)
    return Stack(position, memory, layout)


class FusedStack(Stack):
    """Does the same arithmetic from the weights of stock `layers`, without calling them."""

    def __init__(
        self, layers: Sequence[Any], position: Tensor, memory: Tensor | None, layout: TokenLayout
    ) -> None:
        self._dtype = compute_type(position)
        self._batch, self._queries = position.shape[:2]
        rows = None if memory is None else memory.flatten(0, 1).to(self._dtype)
        super().__init__(position.flatten(0, 1), rows, layout)
        self._weights = _cast_together(
            [x for layer in layers for x in _linears(layer)], self._dtype
        )

    def __call__(self, layer: nn.Module, x: Tensor, references: Tensor) -> Tensor:
        parts, rows = layers_of(layer), x.flatten(0, 1)
        if "self_attention" in parts:
            mixed = self._attend_to_queries(parts["self_attention"], rows)
            rows = _add_and_norm(parts["self_attention_norm"], rows, mixed)
        read = self._attend_to_memory(parts["attention"], rows, references)
        rows = _add_and_norm(parts["attention_norm"], rows, read)
        hidden = _dropout(parts["dropout"], self._linear(parts["expand"], rows).relu_())
        update = self._linear(parts["contract"], hidden)
        return _add_and_norm(parts["feed_forward_norm"], rows, update).view_as(x)

    def _linear(self, layer: nn.Module, rows: Tensor) -> Tensor:
        return F.linear(rows, *self._weights[layer][0])

    def _attend_to_queries(self, attention: Any, rows: Tensor) -> Tensor:
        placed = (rows + self._position).to(self._dtype)
        shape = self._batch, self._queries, attention.num_heads, attention.head_dim
        query, key, value = (
            F.linear(x, *weights).view(shape).transpose(1, 2)
            for x, weights in zip((placed, placed, rows), self._weights[attention], strict=True)
        )
        dropout = attention.dropout if attention.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        return self._linear(attention.out_proj, mixed.transpose(1, 2).reshape_as(rows))

    def _attend_to_memory(
        self, attention: MSDeformAttn, rows: Tensor, references: Tensor
    ) -> Tensor:
        to_value, to_offsets, to_logits, to_output = map(
            layers_of(attention).__getitem__, _PROJECTIONS
        )
        placed = (rows + self._position).to(self._dtype)
        attended = attention.attend(
            self._linear(to_value, rows if self._memory is None else self._memory),
            self._linear(to_offsets, placed),
            self._linear(to_logits, placed),
            references,
            self._layout.shapes,
            self._layout.padding,
            (self._batch, self._queries),
        )
        return self._linear(to_output, attended.flatten(0, 1))


def apply_each(networks: Sequence[Any], inputs: Sequence[Tensor]) -> Tensor:
    """The stacked outputs of like networks of linear layers and ReLUs, each on its own input."""
    first = inputs[0]
    if first.is_cuda and len(inputs) > 1 and may_fuse(first):
        chains = [[*x] if is_stock(x, nn.Sequential) else [x] for x in networks]
        steps = [*zip(*chains, strict=False)]
        if all(len(chain) == len(steps) for chain in chains) and all(map(_are_alike, steps)):
            return apply_batched(steps, inputs)
    return torch.stack([network(x) for network, x in zip(networks, inputs, strict=True)])


def apply_batched(steps: Sequence[Sequence[Any]], inputs: Sequence[Tensor]) -> Tensor:
    """`apply_each`, from each step's layers, with one batched matrix multiplication for a step."""
    x = torch.stack([*inputs]).flatten(1, -2)
    for layers in steps:
        if isinstance(layers[0], nn.ReLU):
            x = x.relu()
        else:
            weight, bias = (
                torch.stack([parameters_of(layer)[name] for layer in layers])
                for name in ("weight", "bias")
            )
            # In this order, each weight's gradient is contiguous, and autograd need not copy it.
            x = torch.baddbmm(bias[..., None], weight, x.mT).mT
    return x.unflatten(1, inputs[0].shape[:-1]).contiguous()


def _are_alike(layers: Sequence[Any]) -> bool:
    if all(has_weights(layer, WideLinear) for layer in layers):
        return len({parameters_of(layer)["weight"].shape for layer in layers}) == 1
    return all(is_stock(layer, nn.ReLU) for layer in layers)


def _dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    return torch.dropout(x, layer.p, layer.training)


def _add_and_norm(norm: _AddAndNorm, x: Tensor, update: Tensor) -> Tensor:
    state, total = parameters_of(norm), x + _dropout(layers_of(norm)["dropout"], update)
    return torch.layer_norm(total, norm.normalized_shape, state["weight"], state["bias"], norm.eps)


def _linears(layer: nn.Module) -> list[Any]:
    """All that holds a matrix, with self-attention standing for its input projections."""
    parts = layers_of(layer)
    linears = [*layers_of(parts["attention"]).values(), parts["expand"], parts["contract"]]
    if "self_attention" in parts:
        linears += [parts["self_attention"], parts["self_attention"].out_proj]
    return linears


def _cast_together(layers: Sequence[Any], dtype: torch.dtype) -> dict[nn.Module, list[_Weights]]:
    """Each layer's weight and bias in `dtype`. Self-attention has three: query, key and value."""
    by_width = defaultdict(list)
    for layer in layers:
        state = parameters_of(layer)
        prefix, parts = ("in_proj_", 3) if "in_proj_weight" in state else ("", 1)
        weight, bias = state[f"{prefix}weight"], state[f"{prefix}bias"]
        outputs, inputs = weight.shape
        by_width[inputs].append((layer, weight, bias, [outputs // parts] * parts))
    cast: dict[nn.Module, list[_Weights]] = {}
    for group in by_width.values():
        owners, weights, biases, heights = zip(*group, strict=True)
        sizes = [size for own in heights for size in own]
        pieces = (torch.cat(x).to(dtype).split_with_sizes(sizes) for x in (weights, biases))
        pairs = zip(*pieces, strict=True)
        cast |= {x: [next(pairs) for _ in own] for x, own in zip(owners, heights, strict=True)}
    return cast


def is_stock_layer(layer: Any) -> bool:
    """Whether an encoder's or a decoder's layer, and all in it, is as it was built."""
    parts = layers_of(layer)
    if is_stock(layer, DecoderLayer):
        attention, norm = parts.get("self_attention"), parts.get("self_attention_norm")
        if not (_is_stock_self_attention(attention) and _is_stock_norm(norm)):
            return False
    elif not is_stock(layer, EncoderLayer) or "self_attention" in parts:
        return False
    if not is_stock(parts.get("attention"), MSDeformAttn):
        return False
    linears = *layers_of(parts["attention"]).values(), parts.get("expand"), parts.get("contract")
    return (
        all(has_weights(linear, WideLinear) for linear in linears)
        and is_stock(parts.get("dropout"), nn.Dropout)
        and _is_stock_norm(parts.get("attention_norm"))
        and _is_stock_norm(parts.get("feed_forward_norm"))
    )


def _is_stock_norm(norm: Any) -> bool:
    return has_weights(norm, _AddAndNorm) and is_stock(layers_of(norm).get("dropout"), nn.Dropout)


def _is_stock_self_attention(attention: Any) -> bool:
    if not is_stock(attention, nn.MultiheadAttention):
        return False
    inward, outward = parameters_of(attention), parameters_of(attention.out_proj)
    tensors = (
        *map(inward.get, ("in_proj_weight", "in_proj_bias")),
        *map(outward.get, ("weight", "bias")),
    )
    return (
        all(type(x) is nn.Parameter for x in tensors)
        and attention.batch_first
        and attention.bias_k is None
        and not attention.add_zero_attn
    )
