"""Plans: what a GPU operator's launch code did for one signature, as a straight-line function.

Launch code takes views, chooses tiles and has Triton specialise its arguments, and that costs the
host several times what the launches do. All of it follows from the signature. So once a signature
has proved common, one run is recorded, and later ones only allocate and launch:

    def replay(t0, t1):
        stream = current_stream(0)
        t2 = c0(c1, c2, c3)                                        # An allocation.
        c4(c5, stream, t0.data_ptr() + 512, t1.data_ptr(), t2.data_ptr())
        return t2

Launch code may therefore depend on its tensors' shapes, strides, types and alignment, and on the
implementation's `settings`, but on nothing else that changes.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from unihead_ops._core.torch_private import bare_allocator, current_stream

# Recording costs about as much as this many runs save, so a size that is rare loses little.
RECORD_AFTER_RUNS = 8

STREAM = object()  # Among a recorded launch's arguments, it stands for the current stream.

_ALLOCATIONS = ("empty", "empty_like", "new_empty")
_READS_OF_VALUES = ("item", "tolist", "__bool__", "__float__", "__index__", "__int__")
_WRITES = ("__iadd__", "__imul__", "__isub__", "__itruediv__", "__setitem__")


class _ThreadState(threading.local):
    recording: "Recording | None" = None


thread = _ThreadState()


class Plan:
    """Runs a function of tensors itself `patience` times, then records it, and then replays it."""

    __slots__ = ("patience", "replay")

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.replay: Callable[..., Any] | None = None

    def run(self, function: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]) -> Any:
        """For a caller that has found no `replay`."""
        self.patience -= 1
        if self.patience != -1:
            return function(tensors)
        # Two arguments may be one tensor today, and not next time.
        aliases = [tensor.detach() for tensor in tensors]
        with Recording(aliases) as recording:
            results = function(aliases)
        self.replay = recording.as_function(results)
        return results


class _Place(NamedTuple):
    """The argument or allocation that a tensor is, or is a view of."""

    name: str
    offset: int  # Of that one in its storage.
    dtype: torch.dtype
    is_whole: bool


class Recording(TorchFunctionMode):
    """Notes every allocation, launch and PyTorch operator. Views need no line."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._places = WeakIdKeyDictionary()
        self._lines: list[str] = []
        self._last_uses: dict[str, int] = {}
        self._constants: dict[str, Any] = {"current_stream": current_stream}
        self._is_paused, self._is_faithful = False, True
        self._device = arguments[0].device
        self._parameters = [self._name(tensor) for tensor in arguments]

    def __enter__(self) -> "Recording":
        thread.recording = self
        return super().__enter__()

    def __exit__(self, *problem: Any) -> None:
        thread.recording = None
        super().__exit__(*problem)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a launch, which is then noted as a whole."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def note(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        as_pointers: bool = False,
    ) -> None:
        with self.paused():
            self._lines.append(self._spell_call(function, arguments, keywords, as_pointers))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if self._is_paused or (args and isinstance(args[0], Tensor) and args[0].is_meta):
            return function(*args, **kwargs)
        if name in _WRITES or "out" in kwargs or (name[-1] == "_" and name[0] != "_"):
            self.note(function, args, kwargs)
            return function(*args, **kwargs)

        results = function(*args, **kwargs)
        self._is_faithful &= name not in _READS_OF_VALUES
        for result in results if type(results) in (tuple, list) else (results,):
            if not isinstance(result, Tensor) or result.is_meta or result in self._places:
                continue
            if name in _ALLOCATIONS:
                layout = tuple(result.shape), result.stride(), result.dtype
                self._assign(result, bare_allocator(result.device), layout, {})
            elif _is_view(result, args[0]) and args[0] in self._places:
                self._places[result] = self._places[args[0]]._replace(is_whole=False)
            else:
                self._is_faithful &= result is results
                self._assign(result, function, args, kwargs)
        return results

    def as_function(self, results: Any) -> Callable[..., Any] | None:
        """None if something happened that a replay could not repeat."""
        # Autograd would refuse in-place changes to a result that it knew to be a view.
        spelt = self._spell(results, lambda tensor: self._as_tensor(tensor, ".detach()"))
        self._lines.append(f"return {spelt}")
        if not self._is_faithful:
            return None
        for name, line in self._last_uses.items():
            if name not in self._parameters and line < len(self._lines) - 1:
                self._lines[line] += f"; del {name}"
        if self._device.type == "cuda":
            self._lines.insert(0, f"stream = current_stream({self._device.index})")
        source = "\n    ".join([f"def replay({', '.join(self._parameters)}):", *self._lines])
        exec(compile(source, "<unihead_ops plan>", "exec"), self._constants)
        return self._constants.pop("replay")

    def _name(self, tensor: Tensor) -> str:
        name = f"t{len(self._last_uses)}"
        self._places[tensor] = _Place(name, int(tensor.storage_offset()), tensor.dtype, True)
        self._last_uses[name] = len(self._lines)
        return name

    def _assign(self, result: Tensor, function: Any, arguments: Any, keywords: Any) -> None:
        self._is_faithful &= result.device == self._device
        call = self._spell_call(function, arguments, keywords, False)
        self._lines.append(f"{self._name(result)} = {call}")

    def _spell_call(self, function: Any, arguments: Any, keywords: Any, as_pointers: bool) -> str:
        spell = self._as_pointer if as_pointers else self._as_tensor
        spelt = [self._spell(argument, spell) for argument in arguments]
        spelt += [f"{name}={self._spell(value, spell)}" for name, value in keywords.items()]
        return f"{self.keep(function)}({', '.join(spelt)})"

    def _spell(self, value: Any, spell_tensor: Callable[[Tensor], str]) -> str:
        if isinstance(value, Tensor):
            return spell_tensor(value)
        if value is STREAM:
            return "stream"
        if not _varies(value):
            return self.keep(value)
        if isinstance(value, dict):
            items = [f"{key!r}: {self._spell(item, spell_tensor)}" for key, item in value.items()]
            return f"{{{', '.join(items)}}}"
        spelt = "".join([f"{self._spell(item, spell_tensor)}, " for item in value])
        if isinstance(value, list):
            return f"[{spelt}]"
        is_named = type(value) is not tuple and spell_tensor != self._as_pointer
        return f"{self.keep(type(value)) if is_named else ''}({spelt})"

    def _as_pointer(self, tensor: Tensor) -> str:
        place, shift = self._use(tensor)
        return f"{place.name}.data_ptr()" + (f" + {shift * tensor.itemsize}" if shift else "")

    def _as_tensor(self, tensor: Tensor, after_view: str = "") -> str:
        (name, _, _, is_whole), shift = self._use(tensor)
        if is_whole:
            return name
        offset = f", {name}.storage_offset() + {shift}" if shift else ""
        return f"{name}.as_strided({tuple(tensor.shape)}, {tensor.stride()}{offset}){after_view}"

    def _use(self, tensor: Tensor) -> tuple[_Place, int]:
        """Its place, and how many elements further on it starts."""
        place = self._places.get(tensor)
        if place is None or place.dtype != tensor.dtype:
            self._is_faithful = False
            return _Place("None", 0, tensor.dtype, True), 0
        self._last_uses[place.name] = len(self._lines)
        return place, int(tensor.storage_offset()) - place.offset

    def keep(self, value: Any) -> str:
        """Makes `value` a constant of the plan, and gives its name."""
        name = f"c{len(self._constants)}"
        self._constants[name] = list(value) if type(value) is list else value
        return name


def _varies(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return any(map(_varies, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or value is STREAM


def _is_view(tensor: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and tensor.untyped_storage() is other.untyped_storage()
