"""A stand-in for `DCNv3`, the extension that InternImage compiles."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from unihead_ops.compat._functions.everywhere import replace_functions
from unihead_ops.compat._imports import Extension, Namespace, on_import, provide
from unihead_ops.compat._passes import dcnv3_gradients, dcnv3_output

_VERSION = "1.1"  # The first whose functions take `remove_center`.


def install() -> None:
    provide(Extension("DCNv3", FUNCTIONS))
    on_import("dcnv3_func", _answer_for_the_version)


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *others: Any) -> list[Tensor]:
    """It takes the forward pass's arguments, and `grad_output` before `im2col_step`."""
    return dcnv3_gradients(others[11], input, offset, mask, *others[:11], *others[12:])


FUNCTIONS = {"dcnv3_forward": dcnv3_output, "dcnv3_backward": dcnv3_backward}


@contextmanager
def _answer_for_the_version(namespace: Namespace) -> Iterator[None]:
    """This file asks `pkg_resources` about the extension, and today's setuptools has none.

    No other code gets the substitute, since some takes its presence for the real thing's.
    """
    real = sys.modules.get("pkg_resources")
    substitute: Any = SimpleNamespace(get_distribution=lambda _: SimpleNamespace(version=_VERSION))
    sys.modules["pkg_resources"] = substitute
    try:
        yield
    finally:
        del sys.modules["pkg_resources"]
        if real is not None:
            sys.modules["pkg_resources"] = real
    replace_functions(namespace)
