"""mmcv: a stand-in for its compiled extension, and direct forward passes for its modules."""

import importlib
import sys

from unihead_ops.compat.mmcv import _deformable
from unihead_ops.compat.mmcv._modules import MIXINS

__all__ = ["MIXINS", "install"]


def install() -> None:
    """Make `mmcv.ops` work with no compiled mmcv, for the whole process.

    Call it before importing `mmcv.ops` or `mmdet.models`. The deformable operators become ours;
    NMS and RoIAlign come from torchvision; focal loss is plain PyTorch; any other raises if called.
    A compiled mmcv that loads keeps all but its deformable operators.
    """
    importlib.import_module("mmcv")  # Its absence is not the extension's.
    try:
        extension = importlib.import_module("mmcv._ext")
    except ImportError:
        from unihead_ops.compat.mmcv import _stand_in as extension

        sys.modules["mmcv._ext"] = extension
    vars(extension).update({name: getattr(_deformable, name) for name in _deformable.__all__})
