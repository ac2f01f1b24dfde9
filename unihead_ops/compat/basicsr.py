"""A stand-in for BasicSR's `deform_conv_ext`."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from unihead_ops.compat._buffers import FUNCTIONS, bypass_autograd
from unihead_ops.compat._imports import Extension, Namespace, on_import, provide

_EXTENSION = Extension("basicsr.ops.dcn.deform_conv_ext", FUNCTIONS)


def install() -> None:
    provide(_EXTENSION)
    on_import("basicsr.ops.dcn.deform_conv", _connect)


@contextmanager
def _connect(namespace: Namespace) -> Iterator[None]:
    with bypass_autograd(namespace):
        yield
    if "deform_conv_ext" not in namespace:  # It was imported earlier, and went without.
        namespace["deform_conv_ext"] = importlib.import_module(_EXTENSION.name)
