"""What the launch code of the CUDA operators shares."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unihead_ops._backends.libraries import Backend

CHUNK_BYTES = 16
MAX_STRIDE_BYTES = 2**31 - 1  # Within an image. See Axis in csrc/cuda/elements.cuh.
WORKSPACE_BYTES = 160 * 2**20  # Larger jobs run in parts.


class Card(NamedTuple):
    capability: int  # That the kernels were compiled for, as in sm_80.
    multiprocessors: int


@functools.cache
def card_of(backend: Backend, device: torch.device) -> Card:
    facts = torch.zeros(2, dtype=torch.int32, device="cpu")
    backend.launch("probe", tensor=torch.empty(0, device=device), facts=facts)
    return Card(*facts.tolist())


def coordinate_type(features: Tensor, *coordinates: Tensor | None) -> torch.dtype:
    """The kernels take coordinates that all have the features' type, or are all float32."""
    match = all(tensor is None or tensor.dtype == features.dtype for tensor in coordinates)
    return features.dtype if match else torch.float32


def is_gatherable(tensor: Tensor) -> bool:
    """Whether the last axis is dense and as well aligned as a new tensor's."""
    *strides, last = tensor.stride()
    size, length = tensor.itemsize, tensor.shape[-1]
    alignment = math.gcd(length * size, CHUNK_BYTES)
    return (
        (last == 1 or length == 1)
        and math.gcd(tensor.data_ptr(), math.gcd(*strides) * size) % alignment == 0
        and max(strides[1:]) * size <= MAX_STRIDE_BYTES
    )


def gatherable(backend: Backend, tokens: Tensor) -> Tensor:
    """`(B, S, C)` or `(B, S, heads, D)` features, copied to channels-last only if they must be."""
    if is_gatherable(tokens):
        return tokens
    copy = tokens.new_empty(tokens.shape)
    backend.launch("copy_tokens", target=copy.flatten(2), source=tokens.flatten(2))
    return copy


def sort_bytes(planes: int, bins: int, samples: int, record_bytes: int) -> int:
    """The workspace of SampleSort in csrc/cuda/sort.cuh."""
    ticket, count = 8, 4
    return planes * (samples * (ticket + record_bytes) + (bins + 1) * count) + ticket


def largest(tensor: Tensor | None) -> Tensor | float:
    """The largest magnitude, left on the device. A factor that is absent counts as one."""
    return 1.0 if tensor is None else torch.linalg.vector_norm(tensor, math.inf).float()


class Sums(NamedTuple):
    """Where the gradient of sampled features accumulates. See Sums in csrc/cuda/scatter.cuh."""

    sums: Tensor | None = None
    range: Tensor | None = None

    @classmethod
    def for_gradient_of(cls, features: Tensor, bound: Callable[[], Tensor | float]) -> "Sums":
        """Deterministic mode sums in fixed point, and calls `bound` for the most a sum can be."""
        batch, tokens, *channels = features.shape
        padded = batch, tokens, -(-math.prod(channels) // 16) * 16
        if not torch.are_deterministic_algorithms_enabled():
            if features.dtype == torch.float32:  # These sums are the gradient itself.
                return cls(features.new_zeros(batch, tokens, math.prod(channels)))
            return cls(features.new_zeros(padded, dtype=torch.float32))
        bound_and_fault = features.new_zeros(2, dtype=torch.float32)
        bound_and_fault[:1].add_(bound())
        return cls(features.new_zeros(padded, dtype=torch.int64), bound_and_fault)

    def finish(self, backend: Backend, features: Tensor) -> Tensor | None:
        """The contiguous gradient of `features`, or None if none was summed."""
        if self.sums is None:
            return None
        if self.sums.dtype == features.dtype:
            return self.sums.view(features.shape)
        gradient = features.new_empty(features.shape)
        backend.launch("finish_sums", target=gradient.flatten(2), **self._asdict())
        return gradient
