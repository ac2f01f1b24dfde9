"""`install`: every stand-in and every replacement, for the whole process."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from unihead_ops.compat import (
    basicsr,
    dcnv2,
    dcnv3,
    dcnv4,
    deformable_detr,
    detectron2,
    mmcv,
    torchvision,
)
from unihead_ops.compat._functions.everywhere import replace_functions
from unihead_ops.compat._imports import Namespace, loaded_modules, on_import, provide

# Their functions are called with no model around them, or by a model that is only unpickled.
_REPLACED_ON_IMPORT = torchvision.MODULE, "ultralytics.nn.modules.utils"


def install() -> None:
    """Make other libraries' deformable operators run on ours, for the whole process.

    It stands in for their compiled extensions, and replaces their plain-PyTorch functions once a
    trial has confirmed what those compute. It serves code imported before it as well as after, and
    imports none of those libraries itself.
    """
    provide(mmcv.EXTENSION)
    for library in (basicsr, dcnv2, dcnv3, dcnv4, deformable_detr, detectron2):
        library.install()
    for name in _REPLACED_ON_IMPORT:
        on_import(name, _replace_afterwards)
    _replace_in_loaded_modules()
    _watch_new_models()


@contextmanager
def _replace_afterwards(namespace: Namespace) -> Iterator[None]:
    yield
    replace_functions(namespace)


def _replace_in_loaded_modules() -> None:
    for _, namespace in loaded_modules():
        replace_functions(namespace)


@functools.cache
def _watch_new_models() -> None:
    """Copies of the functions are in files of any name, which are loaded in any way.

    But each is there by the time that a model which calls it is being built.
    """
    register_module_module_registration_hook(_on_new_layer)


def _on_new_layer(parent: nn.Module, _name: str, _layer: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        cls: type = type(parent)
        _on_new_class(cls)


@functools.cache
def _on_new_class(cls: type) -> None:
    _replace_in_loaded_modules()
    # A file that is run by its path need not be among those.
    replace_functions(getattr(getattr(cls, "forward", None), "__globals__", {}))
