"""Convolutions with their frozen BatchNorm folded in.

    norm(conv(x, W)) = conv(x, s·W) + bias - s·mean,  where s = weight / √(variance + eps)

That saves a pass over each map, and a copy of it for the backward pass. The weights are folded
anew in each call, so gradients reach them, and no change to them can be missed.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unihead_models.parts.layers import _widen_single_column
from unihead_models.parts.recognition import compute_type
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.torch_private import buffers_of, onednn_convolution, parameters_of
from unihead_ops.nn._recognition import infers_on_cpu

RECYCLES_FROM_BYTES = 16 << 20  # The C library mostly reuses smaller maps' memory by itself.


class ConvNorm(NamedTuple):
    """An `nn.Conv2d` with no bias, and the `nn.BatchNorm2d` after it."""

    conv: Any
    norm: Any


class Folded:
    """Runs any of `pairs`, whose norms share one `eps`, on maps of the device and type of `like`.

    Attributes:
        overwrites: Whether a call's result takes the place of its `add_to`.
    """

    def __init__(self, pairs: Sequence[ConvNorm], like: Tensor) -> None:
        self._dtype = compute_type(like)
        self.overwrites = self._on_onednn = _suits_onednn(like)
        # A GPU's host pays for each launch, so there the weights of one shape are folded together.
        # A CPU folds each just before its use, and then finds it in the cache.
        groups = defaultdict(list)
        for pair in pairs:
            groups[parameters_of(pair.conv)["weight"].shape[1:]].append(pair)
        pairs = [pair for group in groups.values() for pair in group]
        scale, shift = _scales_and_shifts([pair.norm for pair in pairs])
        self._biases = _split(shift.to(self._dtype), pairs)
        self._scales: dict[ConvNorm, Tensor] = {}
        self._weights: dict[ConvNorm, Tensor] = {}
        if like.is_cpu:
            self._scales = _split(scale, pairs)
            return
        sizes = [sum(pair.norm.num_features for pair in group) for group in groups.values()]
        for group, part in zip(groups.values(), scale.split_with_sizes(sizes), strict=True):
            self._weights |= _split(self._scaled(group, part), group)

    def __call__(
        self, pair: ConvNorm, x: Tensor, *, relu: bool = True, add_to: Tensor | None = None
    ) -> Tensor:
        """`relu(norm(conv(x)) + add_to)`."""
        conv, bias = pair.conv, self._biases[pair]
        weight = self._weights[pair] if self._weights else self._scaled([pair], self._scales[pair])
        window = conv.stride, conv.padding, conv.dilation, conv.groups
        if self._on_onednn:
            if add_to is None and (shape := _large_output_shape(conv, x)):
                add_to = new_maps(x, shape).zero_()
            return onednn_convolution(x, weight, bias, *window, relu=relu, add_to=add_to)
        if x.is_cpu and (widened := _widen_single_column(conv, (x,))) is not None:
            x = widened
        x = torch.conv2d(x, weight, bias, *window)
        if add_to is not None:
            x.add_(add_to)
        return x.relu_() if relu else x

    def _scaled(self, group: Sequence[ConvNorm], scale: Tensor) -> Tensor:
        weights = [parameters_of(pair.conv)["weight"] for pair in group]
        return ((torch.cat(weights) if weights[1:] else weights[0]) * scale).to(self._dtype)


def new_maps(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Channels-last maps in recycled memory, whose pages need not be faulted in again."""
    batch, channels, height, width = shape
    return new_buffer(like, (batch, height, width, channels), dtype).permute(0, 3, 1, 2)


def window_count(layer: Any, size: int, axis: int) -> int:
    """The length of a convolution's or a pooling's output along an axis."""
    kernel, stride, padding, dilation = (
        x if isinstance(x, int) else x[axis % len(x)]  # One number serves both axes.
        for x in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    )
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def _large_output_shape(conv: Any, x: Tensor) -> tuple[int, ...] | None:
    """oneDNN writes into memory of ours only by adding to it. Zeroing beats faulting it in."""
    sizes = (window_count(conv, size, axis) for axis, size in enumerate(x.shape[2:]))
    shape = len(x), conv.out_channels, *sizes
    return shape if prod(shape) * x.itemsize >= RECYCLES_FROM_BYTES else None


def _scales_and_shifts(norms: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """`(channels, 1, 1, 1)` and `(channels,)`, for all the norms' channels, in float32 at least."""
    states = [parameters_of(norm) | buffers_of(norm) for norm in norms]
    weight, bias, mean, variance = (
        torch.cat([state[name] for state in states])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    if variance.dtype.itemsize < 4:
        variance = variance.float()
    scale = weight * (variance + norms[0].eps).rsqrt()
    return scale.view(-1, 1, 1, 1), torch.addcmul(bias, mean, scale, value=-1)


def _split(rows: Tensor, pairs: Sequence[ConvNorm]) -> dict[ConvNorm, Tensor]:
    if len(pairs) == 1:
        return {pairs[0]: rows}
    parts = rows.split_with_sizes([pair.norm.num_features for pair in pairs])
    return dict(zip(pairs, parts, strict=True))


def _suits_onednn(x: Tensor) -> bool:
    """Its convolutions can add and apply ReLU as they write, but then have no gradient."""
    return (
        infers_on_cpu(x)
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
