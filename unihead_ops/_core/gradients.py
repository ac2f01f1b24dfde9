"""What the backward passes share. Each takes flags, `needs`, and returns only what they ask for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unihead_ops._core.passes import Call, as_sequence
from unihead_ops._core.tensors import dense


def finish_gradients(
    gradients: Sequence[Tensor | None], inputs: Sequence[Tensor | None]
) -> list[Tensor]:
    """Those that were computed, contiguous and in their inputs' types, as the fakes are."""
    return [
        dense(gradient, tensor.dtype)
        for gradient, tensor in zip(gradients, inputs, strict=True)
        if gradient is not None and tensor is not None
    ]


def spread_gradients(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """Puts None in the places of the gradients that were not asked for."""
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


@torch.enable_grad()
def recomputed_gradients(
    forward: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_output: Tensor | Sequence[Tensor],
) -> list[Tensor]:
    """Runs `forward` again, and differentiates it for the inputs that `needs` flags."""
    leaves = [
        None if tensor is None else tensor.detach().requires_grad_(need)
        for tensor, need in zip(inputs, needs, strict=True)
    ]
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    return list(torch.autograd.grad(forward(*leaves), wanted, grad_output, materialize_grads=True))


@torch.enable_grad()
def reference_gradients(
    reference: Callable[[Call], Any], call: Call, needs: Call, grads: Sequence[Tensor | None]
) -> Call:
    """The same for an operator's call. `needs` and the result have the call's structure."""
    leaves: list[Tensor] = []

    def leaf(argument: Tensor) -> Tensor:
        leaves.append(argument.detach().requires_grad_())
        return leaves[-1]

    results = as_sequence(reference(_map_needed(call, needs, leaf, lambda argument: argument)))
    pairs = zip(results, grads, strict=False)
    used = [(x, grad) for x, grad in pairs if grad is not None and grad.numel() and x.requires_grad]
    outputs, grad_outputs = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outputs, leaves, grad_outputs, materialize_grads=True))
    return _map_needed(call, needs, lambda _: next(found), lambda _: None)


def _map_needed(
    call: Call, needs: Call, needed: Callable[[Any], Any], other: Callable[[Any], Any]
) -> Call:
    def mapped(argument: Any, need: Any) -> Any:
        if isinstance(need, list):
            return list(map(mapped, argument, need))
        return needed(argument) if need else other(argument)

    return call._make(map(mapped, call, needs))
