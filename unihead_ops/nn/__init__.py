"""Modules made of the operators, up to the UniHead tower."""

from unihead_ops.nn.cross_task import CrossTaskTransformer
from unihead_ops.nn.dcn import DCNv3, DCNv4
from unihead_ops.nn.deform_attn import MSDeformAttn
from unihead_ops.nn.deform_conv import DeformConv2d, ModulatedDeformConv2dPack
from unihead_ops.nn.dual_axial import DualAxialTransformer
from unihead_ops.nn.unihead import UniHead

__all__ = [
    "CrossTaskTransformer",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DualAxialTransformer",
    "MSDeformAttn",
    "ModulatedDeformConv2dPack",
    "UniHead",
]
