"""The definition of an operator, and the registry of all of them."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from unihead_ops._core import plans
from unihead_ops._core.autograd import Autograd, Formula
from unihead_ops._core.checks import check_floats, check_shape
from unihead_ops._core.examples import Draw
from unihead_ops._core.passes import (
    NAMESPACE,
    Allocate,
    Call,
    Pass,
    as_sequence,
    leader,
    new_meta,
    wants_gradients,
)
from unihead_ops._core.routes import Route, autograd_entry
from unihead_ops._core.signatures import Memo, unwatched_signature
from unihead_ops._core.torch_private import replace_during_onnx_export

REGISTRY: dict[str, "Operator"] = {}
EVERY_RESULT = 2**30  # As `differentiable`, for an operator whose one result is a list.

_log = logging.getLogger(NAMESPACE)


class Implementation(Protocol):
    """An operator's kernels for one kind of device. Each reason ends "eager, because …"."""

    @property
    def kind(self) -> Any:
        """The kernels' language and device."""

    def settings(self) -> Hashable:
        """All besides a call that decides whether any implementation runs, and what it launches."""

    def serves(self, features: Tensor) -> bool:
        """Whether it is meant for this tensor's device."""

    def why_not_wanted(self) -> str | None:
        """What makes the program ask for the reference, just now."""

    def why_unusable(self, operator: "Operator", features: Tensor) -> str | None:
        """What keeps it from this device and type, on this machine."""

    def why_too_large(self, call: Call) -> str | None:
        """Which of its limits the call is past."""

    def run(self, operator: "Operator", call: Call, is_backward: bool = False) -> Any:
        """Allocates one pass's results, and launches its kernels."""


@dataclass(frozen=True, kw_only=True)
class Backward:
    """A backward pass that is a custom operator too, so that compilers and counters see it.

    In the usual case, its arguments are the forward pass's arguments, results and `grad_<result>`,
    under the same names, and `needs`, which has a flag for each of `gradients`. It returns the
    gradients that are flagged. Then `check` and `outputs` follow from the forward pass's.
    """

    arguments: Any
    gradients: Sequence[str] = ()
    flops: Callable[[Call], int] | None = None
    check: Callable[[Call], None] | None = None
    outputs: Callable[[Call, Allocate], Any] | None = None


@dataclass(kw_only=True, eq=False)
class Operator:
    """All that is particular to an operator, besides its kernels. Calling it runs it.

    Attributes:
        name: In `torch.ops.unihead_ops`.
        package: The operator's folder, where its implementations find their launch code.
        arguments: The NamedTuple class of a call.
        results: The results' names. Gradients flow from the first `differentiable` of them.
        check: Raises for a call whose shapes, types, devices or options disagree.
        outputs: `outputs(call, allocate)` gives the results, uninitialised.
        reference: Plain PyTorch. It may leave off results that only the backward pass reads.
        examples: Each makes a call like a detector's, of any size, for the checks to run.
        is_empty: Whether a call has nothing to compute, so that no kernel need expect that.
        formula: The gradients, unless they are just what `backward` returns.
        onnx: What ONNX export traces, if not the reference.
        title: The name of the public function, if there is one.
    """

    name: str
    package: str
    arguments: Any
    results: Sequence[str] = ("output",)
    differentiable: int = 1
    check: Callable[[Call], None]
    outputs: Callable[[Call, Allocate], Any]
    reference: Callable[[Call], Any]
    examples: Sequence[Callable[[Draw], Call]]
    flops: Callable[[Call], int] | None
    implementations: Sequence[Implementation]
    is_empty: Callable[[Call], bool] | None = None
    backward: Backward | None = None
    formula: Formula | None = None
    onnx: Callable[[Call], Any] | None = None
    title: str = ""
    _forward: Pass = field(init=False)
    _backward: Pass = field(init=False)

    def __post_init__(self) -> None:
        self.title = self.title or self.name
        self._forward = Pass(
            self.name, self.arguments, self.check, self.outputs, self.flops, self._forward_kernel
        )
        if self.backward is not None:
            self._backward = Pass(
                f"{self.name}_backward",
                self.backward.arguments,
                self.backward.check or self._check_backward,
                self.backward.outputs or self._new_gradients,
                self.backward.flops,
                self._backward_kernel,
            )
            self._backward.definition.register_autograd(_refuse_double_backward)
        formula = self.formula or self._usual_formula()
        self.autograd = Autograd(self, formula, self._forward.returns_list)
        self.autograd.register(self._forward.definition)
        self.apply = autograd_entry(self.name)
        self.routes = Memo()
        replace_during_onnx_export(f"{NAMESPACE}::{self.name}", self._as_onnx)
        REGISTRY[self.name] = self

    def __call__(self, call: Call) -> Any:
        """The results, from the kernels or else from the reference."""
        tensors: list[Tensor] = []
        if (key := unwatched_signature(call, tensors)) is not None:
            key = key, self.implementations[0].settings()
            if (route := self.routes.get(key)) is not None:
                return route.run(call, tensors)

        self.check_once(call)
        implementation, reason = self.choose(call)
        if implementation is None:
            self._explain(reason)
            return self.reference(call)
        if key is None:
            return self._forward.dispatch(*call)
        is_current = not call[0].is_cuda or call[0].get_device() == torch.cuda.current_device()
        route = Route(self, implementation, None if is_current else math.inf)
        return self.routes.keep(key, route).run(call, tensors)

    def check_once(self, call: Call) -> None:
        self._forward.check_once(call)

    def choose(self, call: Call) -> tuple[Implementation | None, str | None]:
        """The implementation that takes the call, or None and the reason why none does."""
        implementation, reason = self.choose_for(call[0])
        if implementation is not None and (reason := implementation.why_too_large(call)):
            return None, reason
        return implementation, reason

    def choose_for(self, features: Tensor) -> tuple[Implementation | None, str | None]:
        """The same, from only the device and type of a call's first tensor."""
        implementation = self.implementation_for(features)
        if implementation is None:
            return None, f"it has no kernels for {features.device.type} tensors"
        reason = implementation.why_not_wanted() or implementation.why_unusable(self, features)
        return (None, reason) if reason else (implementation, None)

    def fuses(self, features: Tensor) -> bool:
        """For a caller that has an eager route of its own."""
        implementation, reason = self.choose_for(features)
        if implementation is None:
            self._explain(reason)
        return implementation is not None

    def implementation_for(self, features: Tensor) -> Implementation | None:
        for implementation in self.implementations:
            if implementation.serves(features):
                return implementation
        return None

    def implementation_of(self, call: Call) -> Implementation:
        """For a call, forward or backward, that is known to have one."""
        implementation = self.implementation_for(leader(call))
        assert implementation is not None
        return implementation

    def is_usable(self, features: Tensor) -> bool:
        """Whether the custom operator has kernels. In a stored program, no choice precedes it."""
        implementation = self.implementation_for(features)
        return implementation is not None and not implementation.why_unusable(self, features)

    def compute(self, implementation: Implementation, call: Call) -> Any:
        if self.is_empty is not None and self.is_empty(call):
            return self._forward.zeros(call)
        return implementation.run(self, call)

    def run_again(self, call: Call) -> Any:
        """The forward pass as a step of a gradient formula, where the choice has been made."""
        if not _can_skip_dispatcher(call):
            return self._forward.dispatch(*call)
        self._forward.check_once(call)
        return self.compute(self.implementation_of(call), call)

    def run_backward(self, call: Call) -> Any:
        """The backward pass of a forward pass that the kernels ran."""
        if not _can_skip_dispatcher(call):
            return self._backward.dispatch(*call)
        return self._compute_backward(call)

    def flagged_gradients(self, needs: Call, /, **values: Any) -> dict[str, Tensor]:
        """Runs a backward pass of the usual kind, on those of `values` that it takes."""
        assert self.backward is not None
        wanted = [name for name in self.backward.gradients if getattr(needs, name)]
        if not wanted:
            return {}
        values["needs"] = [name in wanted for name in self.backward.gradients]
        call = self.backward.arguments(*[values[name] for name in self.backward.arguments._fields])
        return dict(zip(wanted, self.run_backward(call), strict=True))

    def _explain(self, reason: str | None) -> None:
        if not torch.compiler.is_compiling():
            _log.debug("%s runs eager, because %s.", self.title, reason)

    def _usual_formula(self) -> Formula:
        assert self.backward is not None
        return Formula(self.backward.arguments._fields, self.flagged_gradients)

    def _compute_backward(self, call: Call) -> Any:
        if self.is_empty is not None and leader(call).numel() == 0:
            return self._backward.zeros(call)
        return self.implementation_of(call).run(self, call, is_backward=True)

    def _forward_kernel(self, call: Call) -> Any:
        if not self.is_usable(call[0]):
            return self._reference_in_full(call)
        implementation = self.implementation_of(call)
        if reason := implementation.why_too_large(call):
            raise ValueError(f"{self.title} cannot take this call, because {reason}")
        return self.compute(implementation, call)

    def _backward_kernel(self, call: Call) -> Any:
        if not self.is_usable(leader(call)):
            reason = self.choose_for(leader(call))[1]
            raise RuntimeError(f"{self.title}'s backward kernels cannot run, because {reason}")
        return self._compute_backward(call)

    def _reference_in_full(self, call: Call) -> Any:
        """The reference's results, in the types and layouts that the fake kernel promises."""
        results = self._forward.zeros(call)
        with torch.autocast(call[0].device.type, enabled=False):
            values = as_sequence(self.reference(call))
        for result, value in zip(as_sequence(results), values, strict=False):
            if result.numel() > 0:
                result.copy_(value)
        return results

    def _as_onnx(self, *values: Any) -> Any:
        results = as_sequence((self.onnx or self.reference)(self.arguments(*values)))
        if len(self.results) == 1:
            return list(results) if self._forward.returns_list else results[0]
        return *results, *[results[0].new_empty(0)] * (len(self.results) - len(results))

    def _check_backward(self, call: Call) -> None:
        assert self.backward is not None
        forward = self.arguments(*[getattr(call, name, None) for name in self.arguments._fields])
        self.check(forward)
        expected = self.outputs(forward, new_meta)
        for result, like in zip(self.results, as_sequence(expected), strict=True):
            for name in {result, f"grad_{result}"} & set(call._fields):
                check_floats(**{self.arguments._fields[0]: forward[0], name: getattr(call, name)})
                check_shape(name, getattr(call, name), like.shape)
                if getattr(call, name).dtype != like.dtype:
                    raise TypeError(f"{name} has the wrong type; expected {like.dtype}")
        if len(call.needs) != len(self.backward.gradients):
            raise ValueError(f"needs is {call.needs}; expected flags for {self.backward.gradients}")

    def _new_gradients(self, call: Call, allocate: Allocate) -> list[Tensor]:
        assert self.backward is not None
        flags = zip(self.backward.gradients, call.needs, strict=True)
        inputs = [getattr(call, name) for name, is_needed in flags if is_needed]
        return [allocate(input, input.shape) for input in inputs if input is not None]


def forget_routes() -> None:
    """For a tuner or a test that has changed the launch code's constants."""
    for operator in REGISTRY.values():
        operator.routes.clear()


def _can_skip_dispatcher(call: Call) -> bool:
    if plans.thread.recording is not None:
        return True
    return unwatched_signature(call, []) is not None and not wants_gradients(call)


def _refuse_double_backward(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError(
        "Double backward is unsupported by the fused operators. "
        "Run the forward pass under `unihead_ops.use_backend('eager')`."
    )
