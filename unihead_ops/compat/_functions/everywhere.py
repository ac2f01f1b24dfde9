"""Replaces functions for the whole process, whoever holds them and under whatever name."""

import functools
import inspect
import warnings
from types import FunctionType
from typing import Any

from unihead_ops.compat._functions.forms import FORMS
from unihead_ops.compat._functions.replacement import full_name, is_candidate, replacement_for


def replace_functions(namespace: dict[str, Any]) -> None:
    """Replaces those of a module's functions that prove to be one of our operators."""
    for name in FORMS.keys() & namespace.keys():
        if is_candidate(function := namespace[name]):
            namespace[name] = _replace(function)


@functools.cache
def _replace(function: FunctionType) -> FunctionType:
    """Gives the function a new body, so that earlier imports and pickles of it stay good."""
    replacement = replacement_for(function)
    if isinstance(replacement, str):
        warnings.warn(f"install left {full_name(function)} alone: {replacement}", stacklevel=2)
        return function
    if function.__closure__:  # A decorator's wrapper. A new body would need the same variables.
        wrapper = FunctionType(_forward.__code__, globals())
        functools.update_wrapper(wrapper, function)
        _give_body(wrapper, replacement)
        return wrapper
    _give_body(function, replacement)
    return function


def _give_body(function: FunctionType, replacement: Any) -> None:
    vars(function).update(vars(replacement), __signature__=inspect.signature(function))
    function.__code__ = _forward.__code__.replace(co_name=function.__name__)
    function.__defaults__, function.__kwdefaults__ = None, {"_replacement": replacement}


def _forward(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)
