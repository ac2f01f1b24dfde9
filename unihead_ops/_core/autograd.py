"""Connects an operator's gradient formula to autograd, by its arguments' and results' names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.library import CustomOpDef

from unihead_ops._core.gradients import reference_gradients
from unihead_ops._core.passes import Call, tensors_of

if TYPE_CHECKING:
    from unihead_ops._core.operator import Implementation, Operator


class Formula(NamedTuple):
    """How to differentiate an operator.

    Attributes:
        saves: The tensors to keep, of the arguments and results, or a function of the call that
            names them.
        gradients: Takes `needs`, which is a call of flags, and by keyword: the saved tensors, the
            arguments that are not tensors, and `grad_<result>`, which is None for a result that
            was not used. Returns gradients by the names of their arguments.
    """

    saves: Collection[str] | Callable[[Call], Collection[str]]
    gradients: Callable[..., Mapping[str, Any]]


class Autograd:
    """Serves both the custom operator and the direct call, which has a Function of its own."""

    def __init__(self, operator: Operator, formula: Formula, returns_list: bool) -> None:
        self._operator, self._formula, self._returns_list = operator, formula, returns_list
        self._names = (*operator.arguments._fields, *operator.results)
        self._grad_names = [f"grad_{name}" for name in operator.results[: operator.differentiable]]
        steps = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(operator.name, (torch.autograd.Function,), steps)

    def apply(self, implementation: Implementation, call: Call) -> Any:
        # Autograd sees only the tensors that are arguments by themselves.
        return self._function.apply((implementation, call), *tensors_of(call))

    def register(self, definition: CustomOpDef) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            call = self._operator.arguments(*inputs)
            ctx.is_fused = self._operator.is_usable(call[0])
            self._save(ctx, call, output, self._formula.saves if ctx.is_fused else call._fields)

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            needs = self._operator.arguments(*ctx.needs_input_grad)
            formula = self._formula.gradients if ctx.is_fused else self._through_reference
            gradients = self._differentiate(ctx, formula, needs, grads)
            return tuple(
                gradients.get(name, [None] * len(need) if isinstance(need, list) else None)
                for name, need in needs._asdict().items()
            )

        definition.register_autograd(backward, setup_context=save)

    def _forward(self, ctx: Any, chosen: tuple[Implementation, Call], *tensors: Tensor) -> Any:
        results = self._operator.compute(*chosen)
        self._save(ctx, chosen[1], results, self._formula.saves)
        return tuple(results) if self._returns_list else results

    def _backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        flags, fields = iter(ctx.needs_input_grad[1:]), self._operator.arguments._fields
        lengths: Mapping[str, int | None] = ctx.lengths
        needs = [name in lengths and _take(flags, lengths[name]) for name in fields]
        grads = ([*grads],) if self._returns_list else grads
        gradients = self._differentiate(
            ctx, self._formula.gradients, self._operator.arguments(*needs), grads
        )
        flat: list[Any] = [None]
        for name, length in lengths.items():
            flat += (
                [gradients.get(name)] if length is None else gradients.get(name, [None] * length)
            )
        return tuple(flat)

    def _save(self, ctx: Any, call: Call, results: Any, saves: Any) -> None:
        """Notes each option, and each tensor argument's length, which is None but for a list."""
        if callable(saves):
            saves = saves(call)
        results = (results,) if len(self._operator.results) == 1 else results
        ctx.lengths, ctx.saved, ctx.options, tensors = {}, [], {}, []
        for index, (name, value) in enumerate(zip(self._names, (*call, *results), strict=True)):
            if isinstance(value, Tensor):
                length, items = None, [value]
            elif type(value) is list and value and isinstance(value[0], Tensor):
                length, items = len(value), value
            else:
                ctx.options[name] = value
                continue
            if index < len(call):
                ctx.lengths[name] = length
            if name in saves:
                ctx.saved.append((name, length))
                tensors += items
        ctx.save_for_backward(*tensors)
        if statistics := results[self._operator.differentiable :]:
            ctx.mark_non_differentiable(*statistics)
        ctx.set_materialize_grads(False)  # Zeros for an unused result can be very large.

    def _differentiate(
        self, ctx: Any, formula: Callable[..., Mapping[str, Any]], needs: Call, grads: Sequence[Any]
    ) -> Mapping[str, Any]:
        values = dict(zip(self._grad_names, grads, strict=False))
        if all([grad is None for grad in values.values()]):  # noqa: C419
            return {}
        tensors = iter(ctx.saved_tensors)
        for name, length in ctx.saved:
            values[name] = _take(tensors, length)
        return formula(needs, **ctx.options, **values)

    def _through_reference(self, needs: Call, **values: Any) -> Mapping[str, Any]:
        """For a stored program that has met a device whose kernels cannot be used."""
        call = self._operator.arguments(*[values[name] for name in needs._fields])
        grads = [values[name] for name in self._grad_names]
        grads = grads[0] if self._returns_list else grads
        return reference_gradients(self._operator.reference, call, needs, grads)._asdict()


def _take(items: Any, length: int | None) -> Any:
    return next(items) if length is None else [next(items) for _ in range(length)]
