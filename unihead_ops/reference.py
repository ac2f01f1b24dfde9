"""The operators in plain eager PyTorch, with the signatures of the fused ones."""

from unihead_ops.ops.channel_attention.reference import channel_attention
from unihead_ops.ops.dcnv3.reference import dcnv3
from unihead_ops.ops.deform_attn.reference import ms_deform_attn
from unihead_ops.ops.deform_conv.reference import deform_conv2d
from unihead_ops.ops.dual_axial_attention.reference import dual_axial_attention

__all__ = ["channel_attention", "dcnv3", "deform_conv2d", "dual_axial_attention", "ms_deform_attn"]
