"""Modules made of the operators, up to the UniHead tower."""

from unihead_ops.nn.cross_task import CrossTaskTransformer
from unihead_ops.nn.dual_axial import DualAxialTransformer
from unihead_ops.nn.unihead import UniHead

__all__ = ["CrossTaskTransformer", "DualAxialTransformer", "UniHead"]
