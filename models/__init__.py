"""Detectors built on `unihead_ops`, and the means to train, evaluate and deploy them.

The public names are imported on first use, so that the command line starts without torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from unihead_models.storage.former_paths import FormerPaths

if TYPE_CHECKING:
    from unihead_models import data
    from unihead_models.deploy.inference import predict
    from unihead_models.detectors.factory import create_model, list_models
    from unihead_models.evaluation.evaluate import evaluate
    from unihead_models.storage.released import load_released
    from unihead_models.storage.weights import load, save
    from unihead_models.training.train import train

__all__ = [
    "create_model",
    "data",
    "evaluate",
    "list_models",
    "load",
    "load_released",
    "predict",
    "save",
    "train",
]

_MODULE_OF = {
    "create_model": "detectors.factory",
    "evaluate": "evaluation.evaluate",
    "list_models": "detectors.factory",
    "load": "storage.weights",
    "load_released": "storage.released",
    "predict": "deploy.inference",
    "save": "storage.weights",
    "train": "training.train",
}

sys.meta_path.insert(0, FormerPaths())


def __getattr__(name: str) -> Any:
    if name == "data":
        return import_module(f"{__name__}.data")
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
