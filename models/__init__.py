"""Detectors built on `unihead_ops`, and the means to train, evaluate and deploy them.

The public names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unihead_models import data
    from unihead_models.factory import create_model, list_models
    from unihead_models.inference import predict
    from unihead_models.released import load_released
    from unihead_models.weights import load

__all__ = ["create_model", "data", "list_models", "load", "load_released", "predict"]

_MODULE_OF = {
    "create_model": "factory",
    "list_models": "factory",
    "load": "weights",
    "load_released": "released",
    "predict": "inference",
}


def __getattr__(name: str) -> Any:
    if name == "data":
        return import_module(f"{__name__}.data")
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
