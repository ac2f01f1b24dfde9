"""One pass of an operator, forward or backward, as a custom operator that can also be run directly.

A pass's arguments are a NamedTuple, which is called `call` everywhere. Its fields give the schema,
and its first field is a tensor on the device that runs it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from unihead_ops._core.signatures import Memo, signature

Call = Any
NAMESPACE = "unihead_ops"

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    int: "SymInt",
    list[int]: "SymInt[]",
    float: "float",
    float | None: "float?",
    list[float]: "float[]",
    bool: "bool",
    list[bool]: "bool[]",
}


class Allocate(Protocol):
    """Makes an uninitialised tensor on the device of `like`."""

    def __call__(
        self, like: Tensor, shape: Sequence[int], /, dtype: torch.dtype | None = None
    ) -> Tensor: ...


def new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def new_meta(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """For a check that needs only the shapes and types of some results."""
    return like.new_empty(shape, dtype=dtype, device="meta")


class Pass:
    """Registers `torch.ops.unihead_ops.<name>`, with its fake kernel and its FLOP formula.

    Args:
        arguments: The NamedTuple class of a call.
        check: Raises for a call whose shapes, types, devices or options disagree.
        outputs: `outputs(call, allocate)` gives the results, uninitialised.
        kernel: Computes the results of a call that has passed the check.
    """

    def __init__(
        self,
        name: str,
        arguments: Any,
        check: Callable[[Call], object],
        outputs: Callable[[Call, Allocate], Any],
        flops: Callable[[Call], int] | None,
        kernel: Callable[[Call], Any],
    ) -> None:
        self.arguments, self.check, self.outputs = arguments, check, outputs
        self._checked = Memo()

        def real(*values: Any) -> Any:
            call = arguments(*values)
            self.check_once(call)
            return kernel(call)

        def fake(*values: Any) -> Any:
            call = arguments(*values)
            check(call)
            return outputs(call, new_empty)

        returned = get_type_hints(outputs)["return"]
        schema, self.returns_list = _schema(arguments, returned), returned == list[Tensor]
        self.definition = torch.library.custom_op(
            f"{NAMESPACE}::{name}", real, mutates_args=(), schema=schema
        )
        self.definition.register_fake(fake)
        packet = getattr(getattr(torch.ops, NAMESPACE), name)
        self.dispatch = packet.default
        if flops is not None:
            register_flop_formula(packet, get_raw=True)(
                lambda *values, out_val: flops(arguments(*values))
            )

    def check_once(self, call: Call) -> None:
        if torch.compiler.is_compiling() or (key := signature(call, [])) is None:
            self.check(call)
        elif key not in self._checked:
            self._checked.keep(key, self.check(call))

    def zeros(self, call: Call) -> Any:
        """The results of a call with nothing to compute."""
        results = self.outputs(call, new_empty)
        for result in as_sequence(results):
            result.zero_()
        return results


def as_sequence(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (results,) if isinstance(results, Tensor) else results


def leader(call: Call) -> Tensor:
    """The first tensor. A backward pass's first gradient may be absent."""
    return call[1] if call[0] is None else call[0]


def tensors_of(call: Call) -> list[Tensor]:
    tensors = []
    for argument in call:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif type(argument) is list and argument and isinstance(argument[0], Tensor):
            tensors += argument
    return tensors


def with_tensors(call: Call, tensors: Sequence[Tensor]) -> Call:
    """The call with these in the places of `tensors_of(call)`."""
    remaining = iter(tensors)

    def replaced(argument: Any) -> Any:
        if type(argument) is list:
            return [replaced(item) for item in argument]
        return next(remaining) if isinstance(argument, Tensor) else argument

    return call._make(map(replaced, call))


def wants_gradients(call: Call) -> bool:
    return torch.is_grad_enabled() and any([x.requires_grad for x in tensors_of(call)])  # noqa: C419


def _schema(arguments: Any, returned: Any) -> str:
    fields = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(arguments).items()]
    if get_origin(returned) is tuple:
        results = f"({', '.join(_SCHEMA_TYPES[kind] for kind in get_args(returned))})"
    else:
        results = _SCHEMA_TYPES[returned]
    return f"({', '.join(fields)}) -> {results}"
