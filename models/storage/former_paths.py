"""A detector that was pickled whole names its classes by their modules, and some have moved."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PARTS = ("inputs", "layers", "necks", "towers", "transformer", "transformer.layers")
_MOVED = {
    "unihead_models.weights": "unihead_models.storage.card",
    **{f"unihead_models.{name}": f"unihead_models.parts.{name}" for name in _PARTS},
}


class FormerPaths(MetaPathFinder, Loader):
    """Answers the import of a path in release 0.1.0's pickles with today's module."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
