"""Softmax attention along columns and along rows, with shared values and a fused CAB."""

from unihead_ops.ops.dual_axial_attention.op import (
    dual_axial_attention,
    dual_axial_attention_levels,
)

__all__ = ["dual_axial_attention", "dual_axial_attention_levels"]
