"""Fused operators for object detection in PyTorch."""

from unihead_ops import compat, nn, reference
from unihead_ops._backends import use_backend
from unihead_ops._backends.memory import empty_cache
from unihead_ops.compat import accelerate, install
from unihead_ops.ops.channel_attention import channel_attention
from unihead_ops.ops.dcnv3 import dcnv3
from unihead_ops.ops.deform_attn import ms_deform_attn
from unihead_ops.ops.deform_conv import deform_conv2d
from unihead_ops.ops.dual_axial_attention import dual_axial_attention

__all__ = [
    "accelerate",
    "channel_attention",
    "compat",
    "dcnv3",
    "deform_conv2d",
    "dual_axial_attention",
    "empty_cache",
    "install",
    "ms_deform_attn",
    "nn",
    "reference",
    "use_backend",
]
