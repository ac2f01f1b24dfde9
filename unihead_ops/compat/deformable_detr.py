"""A stand-in for `MultiScaleDeformableAttention`, the extension that Deformable DETR compiles.

DINO, Mask2Former and many other repositories carry a copy of it. Grounding DINO and detrex compile
the same functions into their `_C`.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from unihead_ops.compat import dcnv3
from unihead_ops.compat._functions.everywhere import replace_functions
from unihead_ops.compat._imports import Extension, Namespace, on_import, provide
from unihead_ops.compat._passes import attention_gradients, attention_output

_NAME = "MultiScaleDeformableAttention"


def install() -> None:
    """Make those extensions run our operator, compiled or not, for the whole process."""
    functions: dict[str, Any] = {
        "ms_deform_attn_forward": ms_deform_attn_forward,
        "ms_deform_attn_backward": ms_deform_attn_backward,
    }
    provide(Extension(_NAME, functions, is_superseded=lambda _: True))
    provide(Extension("groundingdino._C", functions))
    provide(Extension("detrex._C", functions | dcnv3.FUNCTIONS))
    for file in ("ms_deform_attn", "ms_deform_attn_func"):
        on_import(file, _connect)


ms_deform_attn_forward = attention_output


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int | None = None,
) -> list[Tensor]:
    """The gradients for `value`, `sampling_locations` and `attention_weights`."""
    return attention_gradients(
        grad_output, value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    )


@contextmanager
def _connect(namespace: Namespace) -> Iterator[None]:
    """A file that was imported earlier may have gone without its extension."""
    yield
    if namespace["__name__"].startswith("groundingdino.") and "_C" not in namespace:
        namespace["_C"] = importlib.import_module("groundingdino._C")
    if "MSDeformAttnFunction" in namespace and namespace.get("MSDA") is None:
        namespace["MSDA"] = importlib.import_module(_NAME)
    replace_functions(namespace)  # DINOv3 calls the extension only for the backward pass.
