"""A call's signature: all about it but its tensors' values and addresses.

On a GPU, checking a call and planning its launches cost the host more than the launches do. So both
are done once for each signature.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from unihead_ops._core.torch_private import is_intercepted

Result = TypeVar("Result")

MAX_REMEMBERED = 4096  # Training meets a few hundred image sizes.
_NUMBERS = (int, float, bool)


def signature(arguments: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """None unless a kernel could take the arguments as they are. Collects their `tensors`.

    A tensor that is fake, meta, sparse, negated or of a subclass needs the dispatcher's help.
    """
    parts: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor or kind is Parameter:
            try:
                address, strides = argument.data_ptr(), argument.stride()
            except RuntimeError:
                return None
            if argument.is_neg() or (not address and (argument.is_meta or argument.numel())):
                return None
            parts += argument.shape, strides, argument.dtype, argument.device, address & 15
            tensors.append(argument)
        elif argument is None or kind in _NUMBERS:
            parts += kind, argument  # Or 1, 1.0 and True would be one.
        elif kind is list or kind is tuple:
            items = tuple(argument) if _are_integers(argument) else signature(argument, tensors)
            if items is None:
                return None
            parts.append(items)
        else:
            return None
    return tuple(parts)


def unwatched_signature(arguments: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """Also None while a compiler, mode, transform or profiler must see each operator."""
    if torch.compiler.is_compiling() or is_intercepted():
        return None
    return signature(arguments, tensors)


def _are_integers(items: Sequence[Any]) -> bool:
    for item in items:  # noqa: SIM110  (`all` takes twice as long.)
        if type(item) is not int:
            return False
    return True


class Memo(dict[tuple[Any, ...], Any]):
    """Results by signature. It starts afresh when it is full."""

    def keep(self, key: tuple[Any, ...], result: Result) -> Result:
        if len(self) >= MAX_REMEMBERED:
            self.clear()
        self[key] = result
        return result


def remembered(check: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of positional arguments, whose outcome follows from their signature."""
    memo = Memo()

    @functools.wraps(check)
    def checked_once(*arguments: Any) -> Result:
        if (key := unwatched_signature(arguments, [])) is None:
            return check(*arguments)
        try:
            return memo[key]
        except KeyError:
            pass
        return memo.keep(key, check(*arguments))

    return checked_once
