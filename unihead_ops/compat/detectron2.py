"""A stand-in for the deformable functions of `detectron2._C`."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unihead_ops.compat._buffers import FUNCTIONS, bypass_autograd
from unihead_ops.compat._imports import (
    Extension,
    Namespace,
    get_compiler_version,
    on_import,
    provide,
)


def install() -> None:
    functions = {name.replace("parameters", "filter"): x for name, x in FUNCTIONS.items()}
    provide(Extension("detectron2._C", functions, _for_collect_env))
    on_import("detectron2.layers.deform_conv", bypass_autograd)
    on_import("detectron2.evaluation.fast_eval_api", _keep_evaluation_working)


def _for_collect_env() -> dict[str, Any]:
    versions = dict.fromkeys(["get_compiler_version", "get_cuda_version"], get_compiler_version)
    return {**versions, "has_cuda": lambda: False}


@contextmanager
def _keep_evaluation_working(namespace: Namespace) -> Iterator[None]:
    """detectron2 turns to pycocotools only if `_C` fails to import, and the stand-in does not."""
    yield
    if not hasattr(importlib.import_module("detectron2._C"), "COCOevalAccumulate"):
        namespace["COCOeval_opt"] = namespace["COCOeval"]
