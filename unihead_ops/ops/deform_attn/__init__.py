"""Multi-scale deformable attention."""

from unihead_ops.ops.deform_attn.op import deform_attn_samples, ms_deform_attn

__all__ = ["deform_attn_samples", "ms_deform_attn"]
