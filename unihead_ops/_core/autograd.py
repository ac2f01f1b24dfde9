"""Connects an operator's gradient formula to autograd, by its arguments' and results' names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.library import CustomOpDef

from unihead_ops._core.gradients import reference_gradients
from unihead_ops._core.passes import Call, as_sequence, tensors_of

if TYPE_CHECKING:
    from unihead_ops._core.operator import Operator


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


class Saved(NamedTuple):
    """What the backward pass must know of a call, besides its tensors' values."""

    lengths: dict[str, int | None]  # Of each tensor argument, which is None unless it is a list.
    kept: list[tuple[str, int | None]]  # The same, of the arguments and results that are saved.
    places: list[int]  # Of those, among the tensors of all arguments and then all results.
    options: dict[str, Any]


class Autograd:
    """Serves both the custom operator and the direct call."""

    def __init__(self, operator: Operator, formula: Formula, returns_list: bool) -> None:
        self._operator, self._formula, self.returns_list = operator, formula, returns_list
        self._names = (*operator.arguments._fields, *operator.results)
        self._grad_names = [f"grad_{name}" for name in operator.results[: operator.differentiable]]

    def register(self, definition: CustomOpDef) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            call = self._operator.arguments(*inputs)
            ctx.is_fused = self._operator.is_usable(call[0])
            ctx.saved = self.describe(call, output, None if ctx.is_fused else call._fields)
            self.save(ctx, ctx.saved, tensors_of(call), output)

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            needs = self._operator.arguments(*ctx.needs_input_grad)
            formula = self._formula.gradients if ctx.is_fused else self._through_reference
            gradients = self._differentiate(ctx.saved, ctx.saved_tensors, formula, needs, grads)
            return tuple(
                gradients.get(name, [None] * len(need) if isinstance(need, list) else None)
                for name, need in needs._asdict().items()
            )

        definition.register_autograd(backward, setup_context=save)

    def describe(self, call: Call, results: Any, names: Any = None) -> Saved:
        """For a backward pass that keeps `names`, or else what the formula says."""
        names = names or self._formula.saves
        names = names(call) if callable(names) else names
        results = (results,) if len(self._operator.results) == 1 else results
        saved, place = Saved({}, [], [], {}), 0
        for index, (name, value) in enumerate(zip(self._names, (*call, *results), strict=True)):
            if not (count := len(tensors_of([value]))):
                saved.options[name] = list(value) if type(value) is list else value
                continue
            length = None if isinstance(value, Tensor) else count
            if index < len(call):
                saved.lengths[name] = length
            if name in names:
                saved.kept.append((name, length))
                saved.places.extend(range(place, place + count))
            place += count
        return saved

    def save(self, ctx: Any, saved: Saved, inputs: Sequence[Tensor], results: Any) -> None:
        results = as_sequence(results)
        tensors = *inputs, *results
        ctx.save_for_backward(*[tensors[place] for place in saved.places])
        if statistics := results[self._operator.differentiable :]:
            ctx.mark_non_differentiable(*statistics)
        ctx.set_materialize_grads(False)  # Zeros for an unused result can be very large.

    def flat_gradients(
        self, saved: Saved, tensors: Sequence[Tensor], flags: Sequence[bool], grads: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        """Where `flags` and the result have an item for each tensor, and none for an option."""
        arguments, lengths, remaining = self._operator.arguments, saved.lengths, iter(flags)
        needs = [name in lengths and _take(remaining, lengths[name]) for name in arguments._fields]
        grads = ([*grads],) if self.returns_list else grads
        formula = self._formula.gradients
        gradients = self._differentiate(saved, tensors, formula, arguments(*needs), grads)
        flat: list[Any] = []
        for name, length in lengths.items():
            flat += (
                [gradients.get(name)] if length is None else gradients.get(name, [None] * length)
            )
        return tuple(flat)

    def _differentiate(
        self,
        saved: Saved,
        tensors: Sequence[Tensor],
        formula: Callable[..., Mapping[str, Any]],
        needs: Call,
        grads: Sequence[Any],
    ) -> Mapping[str, Any]:
        values = dict(zip(self._grad_names, grads, strict=False))
        if all(grad is None for grad in values.values()):
            return {}
        remaining = iter(tensors)
        for name, length in saved.kept:
            values[name] = _take(remaining, length)
        return formula(needs, **saved.options, **values)

    def _through_reference(self, needs: Call, **values: Any) -> Mapping[str, Any]:
        """For a stored program that has met a device whose kernels cannot be used."""
        call = self._operator.arguments(*[values[name] for name in needs._fields])
        grads = [values[name] for name in self._grad_names]
        grads = grads[0] if self.returns_list else grads
        return reference_gradients(self._operator.reference, call, needs, grads)._asdict()


def _take(items: Any, length: int | None) -> Any:
    return next(items) if length is None else [next(items) for _ in range(length)]
