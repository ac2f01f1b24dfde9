"""A stand-in for `MultiScaleDeformableAttention`, the extension that Deformable DETR compiles.

DINO, Mask2Former and many other repositories carry a copy of it.
"""

import sys

from torch import Tensor

from unihead_ops.compat._passes import attention_gradients, attention_output


def install() -> None:
    """Make `import MultiScaleDeformableAttention` give this module, for the whole process."""
    sys.modules["MultiScaleDeformableAttention"] = sys.modules[__name__]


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
