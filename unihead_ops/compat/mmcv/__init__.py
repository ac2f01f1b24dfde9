"""mmcv: a stand-in for its compiled extension, and direct forward passes for its modules."""

import importlib
from typing import Any

from unihead_ops.compat._imports import Extension, provide
from unihead_ops.compat.mmcv import _deformable
from unihead_ops.compat.mmcv._modules import MIXINS

__all__ = ["EXTENSION", "MIXINS", "install"]


def install() -> None:
    """Make `mmcv.ops` work with no compiled mmcv, for the whole process.

    The deformable operators become ours; NMS and RoIAlign come from torchvision, and soft NMS from
    OpenCV; focal loss is plain PyTorch; any other raises if called. A compiled mmcv that loads
    keeps all but its deformable operators.
    """
    provide(EXTENSION)
    importlib.import_module(EXTENSION.name)


def _other_operators() -> dict[str, Any]:
    from unihead_ops.compat.mmcv import _stand_in  # It imports torchvision.

    return {name: getattr(_stand_in, name) for name in _stand_in.__all__}


EXTENSION = Extension(
    "mmcv._ext", {x: getattr(_deformable, x) for x in _deformable.__all__}, _other_operators
)
