"""Seeded inputs for the operators' examples, and the means to compare two runs of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unihead_ops._core.levels import level_tokens
from unihead_ops._core.passes import Call, as_sequence, tensors_of


@dataclass
class Draw:
    """Makes tensors that want gradients, from a generator of its own, for a pyramid of `sizes`.

    The numbers depend on neither the device nor `copies`, which repeats the whole batch.
    """

    sizes: list[int]
    channels: int = 256
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    batch: int = 1
    copies: int = 1
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def pixels(self) -> int:
        return sum(level_tokens(self.sizes))

    def normal(self, *shape: int) -> Tensor:
        if self.device == "meta":
            return torch.empty(shape, device="meta")
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def between_pixels(self, *shape: int) -> Tensor:
        """Distances of a few pixels. None is near a whole one, where a derivative jumps."""
        distances = 2 * self.normal(*shape)
        return distances.floor() + 0.1 + 0.8 * (distances - distances.floor())

    def tokens(self, *shape: int) -> Tensor:
        """`(B, S, *shape)` features."""
        return self.batched(self.normal(self.batch, self.pixels, *shape), self.dtype)

    def rows(self, *shape: int) -> Tensor:
        """`(B·S, *shape)` features."""
        return self.batched(self.normal(self.batch * self.pixels, *shape), self.dtype)

    def weight(self, *shape: int, inputs: int = 1) -> Tensor:
        """In the features' type, and scaled for sums of `inputs` terms."""
        return self.shared(self.normal(*shape) * inputs**-0.5, self.dtype)

    def batched(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """For `values` whose first axis goes with the batch."""
        return torch.cat([self.shared(values, dtype).detach()] * self.copies).requires_grad_()

    def shared(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """For `values` that all images share. Without a `dtype`, they are at least float32."""
        dtype = dtype or torch.promote_types(self.dtype, torch.float32)
        return values.to(dtype).to(self.device).requires_grad_()


def widened(call: Call, dtype: torch.dtype) -> Call:
    """The call with its numbers in a wider type, as new leaves."""

    def widen(value: Any) -> Any:
        if isinstance(value, list):
            return [widen(item) for item in value]
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        return value.detach().to(dtype).requires_grad_(value.requires_grad)

    return call._make(map(widen, call))


def incoming_gradients(results: Sequence[Tensor]) -> list[Tensor]:
    """Seeded sixteenths, which every type holds exactly."""
    draw = Draw([], generator=torch.Generator().manual_seed(1))
    return [((16 * draw.normal(*x.shape)).round() / 16).to(x) for x in results]


GradsFor = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def both_passes(
    forward: Callable[[Call], Any],
    call: Call,
    differentiable: int,
    grads_for: GradsFor = incoming_gradients,
) -> tuple[list[Tensor], list[Tensor]]:
    return with_gradients(as_sequence(forward(call)), call, differentiable, grads_for)


def with_gradients(
    outputs: Sequence[Tensor],
    call: Call,
    differentiable: int,
    grads_for: GradsFor = incoming_gradients,
) -> tuple[list[Tensor], list[Tensor]]:
    """The differentiable results that are not empty, and the gradient of each leaf of the call."""
    results = [x for x in outputs[:differentiable] if x.numel() > 0]
    leaves = [tensor for tensor in tensors_of(call) if tensor.requires_grad]
    gradients = torch.autograd.grad(results, leaves, grads_for(results))
    return [result.detach() for result in results], list(gradients)


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst tensor's error over its norm. NaN if anything is NaN."""
    errors = [
        (a.detach().to(e.device).double() - e.detach()).norm()
        / e.detach().double().norm().clamp_min(1e-30)
        for a, e in zip(actual, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def tolerance(dtype: torch.dtype) -> float:
    """A relative error that rounding does not reach, and that a wrong kernel does."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)
