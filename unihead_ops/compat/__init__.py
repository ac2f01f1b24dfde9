"""Runs models written for other libraries on our operators.

Importing this package imports none of those libraries.
"""

from unihead_ops.compat import deformable_detr, mmcv, torchvision, transformers
from unihead_ops.compat._accelerate import accelerate, register
from unihead_ops.compat._install import install

__all__ = [
    "accelerate",
    "deformable_detr",
    "install",
    "mmcv",
    "register",
    "torchvision",
    "transformers",
]
