"""torchvision's deformable convolution, as a module and as a function."""

import importlib

from torch import Tensor

from unihead_ops.compat._mixin import Mixin
from unihead_ops.ops.deform_conv import deform_conv2d


def install() -> None:
    """Make `torchvision.ops.deform_conv2d` our operator, for the whole process.

    Call it before importing code that says `from torchvision.ops import deform_conv2d`.
    """
    for name in ("torchvision.ops", "torchvision.ops.deform_conv"):
        vars(importlib.import_module(name))["deform_conv2d"] = deform_conv2d


class _DeformConv2d(Mixin):
    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


MIXINS: dict[str, type[Mixin]] = {"torchvision.ops.deform_conv.DeformConv2d": _DeformConv2d}
