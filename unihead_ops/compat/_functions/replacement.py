"""Confirms what a foreign function computes, and makes one that does the same on our operators."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, TypeGuard

import torch
from torch import Tensor

from unihead_ops._core.examples import Draw, incoming_gradients, relative_error, tolerance
from unihead_ops.compat._functions.backpropagation import gradients
from unihead_ops.compat._functions.forms import FORMS, Form
from unihead_ops.compat._layout import row_major

Function = Callable[..., Any]


def is_candidate(value: object) -> TypeGuard[FunctionType]:
    """Whether it is someone else's function with a name that we know."""
    if type(value) is not FunctionType or value.__name__ not in FORMS:
        return False
    return not str(value.__module__).startswith("unihead_ops.")


@functools.cache
def replacement_for(function: FunctionType) -> Function | str:
    """The fast function, or else the reason why there is none."""
    original = copy_function(function)  # `install` changes the function itself.
    reason = "it takes its arguments in no layout that we know"
    for form in FORMS[function.__name__]:
        try:
            replacement = _confirmed(original, form)
        except Exception:  # Foreign code refuses another layout in any way that it likes.
            continue
        if replacement is not None:
            return replacement
        reason = "on a trial input, its results or gradients differ from our operator's"
    return reason


def full_name(function: FunctionType) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def copy_function(
    function: FunctionType,
    code: CodeType | None = None,
    closure: tuple[CellType, ...] | None = None,
) -> FunctionType:
    copy = FunctionType(
        code or function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        closure or function.__closure__,
    )
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


class Held:
    """A replacement that a module keeps in an attribute. It pickles by its original's name."""

    def __init__(self, function: FunctionType) -> None:
        replacement = replacement_for(function)
        self.function = function
        self.replacement = function if isinstance(replacement, str) else replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self.function,)  # Saved models refer to this name.


def _confirmed(original: FunctionType, form: Form) -> Function | None:
    """None if `original` takes the form's example, and computes something else."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        example = form.example(Draw([]))
        parameters = inspect.signature(original).parameters
        options = {name: value for name, value in form.options.items() if name in parameters}
        for keywords in [{}, options] if options else [{}]:
            expected = _both_passes(original, example, keywords)
            actual = _both_passes(form.compute, example, keywords)
            if [x.shape for x in actual] != [x.shape for x in expected]:
                return None
            if not relative_error(actual, expected) < tolerance(torch.float32):
                return None
    is_transposed = not expected[0].is_contiguous()
    if is_transposed and not expected[0].mT.is_contiguous():
        return None
    return _replacement(original, form, len(example), is_transposed)


def _both_passes(
    function: Function, example: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """The output, and then the gradients."""
    leaves: list[Tensor] = []

    def as_leaves(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(as_leaves, value))
        if isinstance(value, Tensor) and value.is_floating_point():
            leaves.append(value := value.clone().requires_grad_())
        return value

    output = function(*map(as_leaves, example), **keywords)
    return [output, *gradients(output, leaves, *incoming_gradients([output]))]


def _replacement(original: FunctionType, form: Form, leading: int, is_transposed: bool) -> Function:
    """It leaves to `original` each call that differs in kind from the trial, and each bad one."""
    parameters = inspect.signature(original).parameters
    names, compute = list(parameters), form.compute
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters.values()):
        raise TypeError("its parameters have no names")
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    options = [name for name in names[leading:] if name in form.options]
    untried = [name for name in names[leading:] if name not in form.options]

    def replacement(*args: Any, **kwargs: Any) -> Any:
        values = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        is_usual = len(values) == len(names) >= len(args) + len(kwargs) and all(
            [_is_same(values[name], defaults[name]) for name in untried]  # noqa: C419
        )
        # A TorchScript trace must load without us. The older ONNX exporter traces too.
        if not is_usual or (torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export()):
            return original(*args, **kwargs)
        try:
            keywords = {name: values[name] for name in options}
            output = compute(*[values[name] for name in names[:leading]], **keywords)
        except (KeyError, TypeError, ValueError):
            return original(*args, **kwargs)
        return row_major(output.mT).mT if is_transposed else row_major(output)

    # `torch.jit.script` compiles what this returns in the function's place.
    vars(replacement)["__prepare_scriptable__"] = lambda: original
    return replacement


def _is_same(value: object, default: object) -> bool:
    return value is default or (isinstance(value, (str, int, float)) and value == default)
