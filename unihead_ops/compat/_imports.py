"""Acts on other libraries' modules as they are imported, or at once if they already have been."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

Namespace = dict[str, Any]
# It is entered before a module's code runs, and left afterwards.
Hook = Callable[[Namespace], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class Extension:
    """A compiled module that we stand in for. A real one keeps all but the same-named functions.

    Attributes:
        functions: Ours, by name.
        extras: Gives what else the module has where there is no real one.
        has_common_name: Whether a module of this name that fails to load may be anything else.
        is_superseded: Whether a real one is to be passed over, without loading it.
    """

    name: str
    functions: Mapping[str, Any]
    extras: Callable[[], Mapping[str, Any]] = dict
    has_common_name: bool = False
    is_superseded: Callable[[ModuleSpec], bool] | None = None

    def fill(self, namespace: Namespace) -> None:
        namespace.update(self.functions, **self.extras())
        namespace.setdefault("__getattr__", self._refuse)

    def patch(self, namespace: Namespace) -> None:
        namespace.update({name: x for name, x in self.functions.items() if name in namespace})

    def _refuse(self, name: str) -> NoReturn:
        raise AttributeError(
            f"module {self.name!r} has no attribute {name!r}: it is the stand-in from "
            "unihead_ops, which has only the deformable operators"
        )


def get_compiler_version() -> str:
    """For the `collect_env` that mmdetection 2 and detectron2 call before they train."""
    return "n/a (unihead_ops stands in for the compiled operators)"


_extensions: dict[str, Extension] = {}
_hooks: dict[str, Hook] = {}


def provide(extension: Extension) -> None:
    _extensions[extension.name] = extension
    _watch_imports()
    if (module := sys.modules.get(extension.name)) is not None:
        extension.patch(vars(module))


def on_import(name: str, hook: Hook) -> None:
    """`name` is a module's whole name, or its last part, for a file that repositories copy."""
    _hooks[name] = hook
    _watch_imports()
    for module_name, namespace in loaded_modules():
        if name in (module_name, module_name.rpartition(".")[2]):
            with hook(namespace):
                pass


def loaded_modules() -> Iterator[tuple[str, Namespace]]:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            yield name, object.__getattribute__(module, "__dict__")  # A lazy one stays asleep.


def _watch_imports() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        extension = _extensions.get(name)
        hook = _hooks.get(name) or _hooks.get(name.rpartition(".")[2])
        if extension is None and hook is None:
            return None
        others = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is None or spec.origin is None:  # At most a folder of that name, with no code.
            if extension is None:
                return spec
            spec = spec or ModuleSpec(name, None)
            spec.loader = None
        elif extension and extension.is_superseded and extension.is_superseded(spec):
            spec = ModuleSpec(name, None)
        spec.loader = _Loader(spec.loader, extension, hook)
        return spec


class _Loader(Loader):
    def __init__(self, real: Any, extension: Extension | None, hook: Hook | None) -> None:
        self.real, self.extension, self.hook = real, extension, hook

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        try:
            return None if self.real is None else self.real.create_module(spec)
        except ImportError:  # It was compiled for another PyTorch, for one.
            if self.extension is None or self.extension.has_common_name:
                raise
            self.real = None
            return None

    def exec_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        if self.real is None:
            assert self.extension is not None
            self.extension.fill(namespace)
            return
        namespace["__loader__"] = namespace["__spec__"].loader = self.real
        with self.hook(namespace) if self.hook else contextlib.nullcontext():
            self.real.exec_module(module)
        if self.extension is not None:
            self.extension.patch(namespace)

    def __getattr__(self, name: str) -> Any:
        """Such as `get_code`, for `runpy`."""
        return getattr(self.real, name)


_finder = _Finder()
