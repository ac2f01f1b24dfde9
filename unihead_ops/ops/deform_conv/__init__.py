"""Modulated deformable convolution."""

from unihead_ops.ops.deform_conv.op import deform_conv2d, deform_conv_levels

__all__ = ["deform_conv2d", "deform_conv_levels"]
