"""The UniHead tower: deformation, global and cross-task perception, shared by all levels."""

from collections.abc import Sequence

from torch import Tensor, nn

from unihead_ops.nn import _fused
from unihead_ops.nn._checks import check_count, check_maps
from unihead_ops.nn._layers import depthwise, initialised
from unihead_ops.nn.cross_task import CrossTaskTransformer, LocalityForm
from unihead_ops.nn.deform_conv import ModulatedDeformConv2dPack
from unihead_ops.nn.dual_axial import DualAxialTransformer


class UniHead(nn.Module):
    """Stems, DAT blocks, a position code for each task, and pairs of CIT blocks.

    Takes a list of `(B, C, H, W)` levels, finest first, and returns a list of class features and
    a list of box features, of the same shapes.

    Args:
        channels: the width throughout, a multiple of 32.
        num_dat: how many `DualAxialTransformer` blocks there are.
        num_cit: how many pairs of `CrossTaskTransformer` blocks there are.
        num_stems: how many 3×3 convolutions come first.
        deformable: whether those are modulated deformable convolutions, or plain ones.
        stripe, cab: see `DualAxialTransformer`.
        cross_task, normalize, locality, final_norm: see `CrossTaskTransformer`.
    """

    def __init__(
        self,
        channels: int = 256,
        num_dat: int = 2,
        num_cit: int = 2,
        *,
        num_stems: int = 1,
        deformable: bool = True,
        stripe: int = 1,
        cab: bool = True,
        cross_task: bool = True,
        normalize: bool = True,
        locality: LocalityForm | None = "released",
        final_norm: bool = False,
    ) -> None:
        super().__init__()
        check_count("channels", channels, least=1)
        check_count("num_dat", num_dat, least=0)
        check_count("num_cit", num_cit, least=0)
        check_count("num_stems", num_stems, least=0)

        def cit() -> CrossTaskTransformer:
            return CrossTaskTransformer(
                channels,
                cross_task=cross_task,
                normalize=normalize,
                locality=locality,
                final_norm=final_norm,
            )

        self.channels = channels
        self.stems = nn.ModuleList(_stem(channels, deformable) for _ in range(num_stems))
        self.dat = nn.ModuleList(
            DualAxialTransformer(channels, stripe=stripe, cab=cab) for _ in range(num_dat)
        )
        self.class_position = depthwise(channels, 3)
        self.box_position = depthwise(channels, 3)
        self.class_cit = nn.ModuleList(cit() for _ in range(num_cit))
        self.box_cit = nn.ModuleList(cit() for _ in range(num_cit))

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if not isinstance(levels, list | tuple):
            raise TypeError(f"levels is a {type(levels).__name__}; expected a list of tensors")
        if not levels:
            raise ValueError("levels is empty; expected at least one tensor")
        check_maps({f"levels[{i}]": level for i, level in enumerate(levels)}, self.channels)
        if _fused.applies(self, levels):
            return _fused.run_tower(self, levels)
        outputs = [self._forward_level(level) for level in levels]
        return [classes for classes, _ in outputs], [boxes for _, boxes in outputs]

    def _forward_level(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for block in (*self.stems, *self.dat):
            x = block(x)
        classes, boxes = x + self.class_position(x), x + self.box_position(x)
        for class_block, box_block in zip(self.class_cit, self.box_cit, strict=True):
            classes, boxes = class_block(classes, boxes), box_block(boxes, classes)
        return classes, boxes


def _stem(channels: int, deformable: bool) -> nn.Module:
    if not deformable:
        return initialised(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
    stem = ModulatedDeformConv2dPack(channels, channels, 3, padding=1, bias=False)
    bound = (9 * channels) ** -0.5
    nn.init.uniform_(stem.weight, -bound, bound)
    initialised(stem.conv_offset)
    return stem
