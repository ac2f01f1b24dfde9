"""Runs argument checks once for each combination of shapes, types, devices and options.

On a GPU, checking a call costs the host more than launching its kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from unihead_ops._core.torch_private import dispatch_keys, ordinary_dispatch_keys

Result = TypeVar("Result")

MAX_REMEMBERED = 4096  # Training meets a few hundred image sizes.
_NUMBERS = (int, float, bool)


def signature(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a check may depend on, or None unless a kernel could take the arguments as they are.

    A tensor that is fake, meta, sparse, batched or of a subclass needs the dispatcher's help.
    """
    parts: list[Any] = []
    keys = 0
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor or kind is Parameter:
            own_keys = dispatch_keys(argument)
            if own_keys != keys and own_keys & ~ordinary_dispatch_keys():
                return None
            keys = own_keys
            parts += argument.shape, argument.dtype, argument.get_device()
        elif kind in _NUMBERS or argument is None:
            parts += kind, argument  # Or 1, 1.0 and True would be one.
        elif kind is list or kind is tuple:
            items = tuple(argument) if _are_integers(argument) else signature(argument)
            if items is None:
                return None
            parts.append(items)
        else:
            return None
    return tuple(parts)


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
        if torch.compiler.is_compiling() or (key := signature(arguments)) is None:
            return check(*arguments)
        try:
            return memo[key]
        except KeyError:
            pass
        return memo.keep(key, check(*arguments))

    return checked_once
