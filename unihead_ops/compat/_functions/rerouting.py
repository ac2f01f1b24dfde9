"""Copies of a class's methods that call replacements, while the originals stay as they are.

A method reaches a function by a global name, as a module's attribute, by an import of its own, from
its closure, or through helpers that do. Its copy has the same bytecode and the same live globals.
Only the name differs: a new private one, under which the replacement stands beside the function.
"""

import contextlib
import dis
import functools
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch.autograd import Function

from unihead_ops.compat._functions.replacement import (
    copy_function,
    full_name,
    is_candidate,
    replacement_for,
)

Namespace = dict[str, Any]

# Enough for a method, an autograd function, the decorator on its `forward`, and that `forward`.
_DEPTH = 3
_NEVER_CALL_OURS = {"numpy", "torch", "unihead_ops", *sys.stdlib_module_names}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}


class Rerouted(NamedTuple):
    value: Any = None  # None where there is nothing to change.
    refusals: frozenset[str] = frozenset()  # Each is a function's name and why it stays.


@functools.cache
def rerouted_methods(cls: type, depth: int = _DEPTH) -> Rerouted:
    """By name, those of the class's own methods that reach a function that we replace."""
    if _never_calls_ours(cls.__module__):
        return Rerouted({})
    # What a constructor stores is replaced on the instance.
    results = {name: _reroute(x, depth) for name, x in vars(cls).items() if name != "__init__"}
    methods = {name: result.value for name, result in results.items() if result.value is not None}
    return Rerouted(methods, frozenset().union(*(x.refusals for x in results.values())))


def _reroute(value: Any, depth: int) -> Rerouted:
    kind = type(value)
    if is_candidate(value):
        replacement = replacement_for(value)
        if isinstance(replacement, str):
            return Rerouted(None, frozenset([f"{full_name(value)} alone: {replacement}"]))
        return Rerouted(replacement)
    if kind is staticmethod or kind is classmethod:
        function, refusals = _reroute(value.__func__, depth)
        return Rerouted(function and kind(function), refusals)
    if depth > 0 and kind is FunctionType:
        return _reroute_function(value, depth)
    if depth > 0 and issubclass(kind, type) and issubclass(value, Function):
        methods, refusals = rerouted_methods(value, depth)
        return Rerouted(kind(value.__name__, (value,), methods) if methods else None, refusals)
    return Rerouted()


@functools.cache
def _reroute_function(function: FunctionType, depth: int) -> Rerouted:
    refusals: set[str] = set()

    def reroute(value: Any) -> Any:
        result = _reroute(value, depth - 1)
        refusals.update(result.refusals)
        return result.value

    code, cells = function.__code__, function.__closure__ or ()
    enclosed = dict(zip(code.co_freevars, map(_contents, cells), strict=True))
    replaced = [reroute(value) for value in enclosed.values()]
    closure = tuple(
        old if x is None else CellType(x) for old, x in zip(cells, replaced, strict=True)
    )

    def rename(code: CodeType, variables: Namespace) -> CodeType:
        owners: dict[str, list[Namespace | None]] = defaultdict(list)
        for name, owner in _lookups(code, function.__globals__, variables):
            owners[name].append(owner)
        names = {name: name for name in code.co_names}
        for name, (owner, *others) in owners.items():
            targets = [reroute(x.get(name)) for x in (owner, *others) if x is not None]
            if all(target is None for target in targets):
                continue
            if owner is None or any(other is not owner for other in others):
                refusals.add(f"{full_name(function)} alone: it uses {name!r} for several things")
                continue
            names[name] = f"_{name}_{id(targets[0]):x}"
            owner[names[name]] = targets[0]
        constants = [rename(x, {**variables}) if type(x) is CodeType else x for x in code.co_consts]
        return code.replace(co_names=tuple(names.values()), co_consts=tuple(constants))

    # Only a decorator from those libraries can lead anywhere, and it does so by its closure.
    if not _never_calls_ours(function.__globals__.get("__name__")):
        code = rename(code, enclosed)
    is_changed = code != function.__code__ or any(value is not None for value in replaced)
    copy = copy_function(function, code, closure) if is_changed else None
    return Rerouted(copy, frozenset(refusals))


def _lookups(
    code: CodeType, globals: Namespace, variables: Namespace
) -> Iterator[tuple[str, Namespace | None]]:
    """Each use of one of `co_names`, and the namespace that it reads, where that can be known.

    It adds to `variables` the modules that the code assigns to them. One that may hold anything
    else, as a parameter or by another branch, counts as unknown.
    """
    variables.update(dict.fromkeys(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]))
    top: Any = None  # Of the stack.
    imported: Any = None
    constants: list[Any] = [0, None]
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            top = None
        if operation in ("SWAP", "ROT_TWO"):  # A step of `import a.b.c as d`.
            imported, top = top, None
        elif operation == "IMPORT_NAME":
            top = imported = _imported(argument, constants[-2], constants[-1], globals)
            yield argument, None
        elif instruction.opcode in dis.hasname:
            source = imported if operation == "IMPORT_FROM" else top
            owner = globals if operation == "LOAD_GLOBAL" else None
            if operation in _ATTRIBUTE_LOADS and issubclass(type(source), ModuleType):
                owner = object.__getattribute__(source, "__dict__")  # A lazy module stays asleep.
            yield argument, owner
            top = None if owner is None else owner.get(argument)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(argument)
            top = None
        elif instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
            # From Python 3.13 on, one instruction may name two variables.
            names = argument if isinstance(argument, tuple) else [argument]
            if operation.startswith("STORE"):
                variables[names[0]] = top if variables.get(names[0], top) is top else None
            top = variables.get(names[-1]) if "LOAD" in operation else None
        elif operation != "EXTENDED_ARG":
            top = None


def _imported(name: str, level: int, members: Any, globals: Mapping[str, Any]) -> ModuleType | None:
    """What an import statement gives. Only torchvision is worth importing ahead of its time."""
    with contextlib.suppress(ImportError):
        name = resolve_name("." * level + name, globals.get("__package__"))
        if name.partition(".")[0] == "torchvision":
            importlib.import_module(name)
    return sys.modules.get(name if members else name.partition(".")[0])


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _never_calls_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] in _NEVER_CALL_OURS
