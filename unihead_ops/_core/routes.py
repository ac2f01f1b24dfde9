"""The direct route of a call to its kernels, past the dispatcher and its Python wrappers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from unihead_ops._core import plans
from unihead_ops._core.autograd import Saved
from unihead_ops._core.passes import Call, with_tensors
from unihead_ops._core.plans import Plan
from unihead_ops._core.signatures import Memo, unwatched_signature
from unihead_ops._core.torch_private import bare_apply

if TYPE_CHECKING:
    from unihead_ops._core.operator import Implementation, Operator


class Route:
    """Serves the calls of one signature, which has been checked, under one set of settings."""

    __slots__ = ("_backward", "_forward", "_implementation", "_operator", "_patience", "_saved")

    def __init__(
        self, operator: Operator, implementation: Implementation, patience: float | None = None
    ) -> None:
        self._operator, self._implementation = operator, implementation
        self._patience = plans.RECORD_AFTER_RUNS if patience is None else patience
        if implementation.kind == "cpu":  # There a call's work hides what it costs to start.
            self._patience = math.inf
        self._forward, self._backward = Plan(self._patience), Memo()
        self._saved: Saved | None = None

    def run(self, call: Call, tensors: Sequence[Tensor]) -> Any:
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:  # Autograd sees only those that are arguments themselves.
                    return self._operator.apply((self, call), *tensors)
        return self._compute(call, tensors)

    def _compute(self, call: Call, tensors: Sequence[Tensor]) -> Any:
        if (replay := self._forward.replay) is not None:
            return replay(*tensors)

        def compute(given: Sequence[Tensor]) -> Any:
            same = call if given is tensors else with_tensors(call, given)
            return self._operator.compute(self._implementation, same)

        return self._forward.run(compute, tensors)

    def forward(self, ctx: Any, call: Call, tensors: Sequence[Tensor]) -> Any:
        autograd, results = self._operator.autograd, self._compute(call, tensors)
        if self._saved is None:
            self._saved = autograd.describe(call, results)
        ctx.route = self
        autograd.save(ctx, self._saved, tensors, results)
        return tuple(results) if autograd.returns_list else results

    def backward(self, ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
        flags, kept = ctx.needs_input_grad[1:], ctx.saved_tensors

        def differentiate(given: Sequence[Tensor]) -> tuple[Any, ...]:
            assert self._saved is not None
            remaining = iter(given[len(kept) :])
            same = [None if grad is None else next(remaining) for grad in grads]
            return self._operator.autograd.flat_gradients(
                self._saved, given[: len(kept)], flags, same
            )

        # Hooks may have changed what was saved, and a gradient may have any strides.
        tensors: list[Tensor] = []
        key = None if self._patience == math.inf else unwatched_signature((*kept, *grads), tensors)
        if key is None or torch.is_grad_enabled():
            return differentiate([*kept, *[grad for grad in grads if grad is not None]])
        key = key, flags, self._implementation.settings()
        plan = self._backward.get(key) or self._backward.keep(key, Plan(self._patience))
        return plan.run(differentiate, tensors) if plan.replay is None else plan.replay(*tensors)


def autograd_entry(name: str) -> Callable[..., Any]:
    """`apply((route, call), *tensors)`, whose node in the graph has the operator's name."""

    def forward(ctx: Any, chosen: tuple[Route, Call], *tensors: Tensor) -> Any:
        return chosen[0].forward(ctx, chosen[1], tensors)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.route.backward(ctx, grads)

    steps = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return bare_apply(type(name, (torch.autograd.Function,), steps))
