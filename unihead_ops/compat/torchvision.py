"""torchvision's deformable convolution."""

import importlib

from unihead_ops.compat._functions.everywhere import replace_functions

MODULE = "torchvision.ops.deform_conv"


def install() -> None:
    """Make `torchvision.ops.deform_conv2d` run our operator, for the whole process."""
    replace_functions(vars(importlib.import_module(MODULE)))
