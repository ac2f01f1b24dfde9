"""The UniHead tower: deformation, global and cross-task perception, shared by all levels."""

from collections.abc import Sequence

from torch import Tensor, nn

from unihead_ops._core.levels import level_sizes, to_levels, to_tokens
from unihead_ops._core.tensors import autocast
from unihead_ops._core.torch_private import layers_of
from unihead_ops.nn._checks import check_count, check_maps
from unihead_ops.nn._folding import joined
from unihead_ops.nn._layers import initialised, new_depthwise
from unihead_ops.nn._recognition import (
    call_can_fuse,
    has_parameters,
    is_conv,
    is_depthwise,
    is_stock,
    keeps_size,
    members,
)
from unihead_ops.nn.cross_task import (
    CrossTaskTransformer,
    LocalityForm,
    fused_pair,
    have_own_statistics,
    is_pair,
)
from unihead_ops.nn.deform_conv import ModulatedDeformConv2dPack
from unihead_ops.nn.dual_axial import DualAxialTransformer
from unihead_ops.ops.tower.depthwise import depthwise
from unihead_ops.ops.tower.fold_layers import fold_layers
from unihead_ops.ops.tower.fold_layers.call import RESIDUAL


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
        self.stems = nn.ModuleList(_new_stem(channels, deformable) for _ in range(num_stems))
        self.dat = nn.ModuleList(
            DualAxialTransformer(channels, stripe=stripe, cab=cab) for _ in range(num_dat)
        )
        self.class_position = new_depthwise(channels, 3)
        self.box_position = new_depthwise(channels, 3)
        self.class_cit = nn.ModuleList(cit() for _ in range(num_cit))
        self.box_cit = nn.ModuleList(cit() for _ in range(num_cit))

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if not isinstance(levels, list | tuple):
            raise TypeError(f"levels is a {type(levels).__name__}; expected a list of tensors")
        if not levels:
            raise ValueError("levels is empty; expected at least one tensor")
        check_maps({f"levels[{i}]": level for i, level in enumerate(levels)}, self.channels)
        if call_can_fuse(levels) and self.recognises_itself():
            return self._fused(levels)
        outputs = [self._plain(level) for level in levels]
        return [classes for classes, _ in outputs], [boxes for _, boxes in outputs]

    def _plain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for block in (*self.stems, *self.dat):
            x = block(x)
        classes, boxes = x + self.class_position(x), x + self.box_position(x)
        for class_block, box_block in zip(self.class_cit, self.box_cit, strict=True):
            classes, boxes = class_block(classes, boxes), box_block(boxes, classes)
        return classes, boxes

    def recognises_itself(self) -> bool:
        """Whether every block and layer is still what `__init__` could make, so that all fuse.

        If not, the tower calls its blocks level by level, and each decides for itself.
        """
        layers, channels = layers_of(self), self.channels
        class_cit, box_cit = members(layers["class_cit"]), members(layers["box_cit"])
        return (
            all(_is_stem(stem, channels) for stem in members(layers["stems"]))
            and all(_is_dat(block, channels) for block in members(layers["dat"]))
            and is_depthwise(layers.get("class_position"), channels, 3)
            and is_depthwise(layers.get("box_position"), channels, 3)
            and len(class_cit) == len(box_cit)
            and all(is_pair(*pair, channels) for pair in zip(class_cit, box_cit, strict=True))
            and have_own_statistics(class_cit + box_cit)
        )

    def _fused(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """All levels share one buffer of tokens, and the two streams lie side by side in it."""
        sizes = level_sizes(levels)
        tokens = self._fused_stems(levels, sizes)
        x = autocast(tokens).contiguous()
        for block in members(self.dat):
            x = block.fused(x, sizes)
        x = self._fused_positions(x, sizes)
        for pair in zip(members(self.class_cit), members(self.box_cit), strict=True):
            x = fused_pair(pair, x, sizes)
        classes, boxes = x.to(tokens.dtype).unbind(2)
        return to_levels(classes, sizes), to_levels(boxes, sizes)

    def _fused_stems(self, levels: Sequence[Tensor], sizes: list[int]) -> Tensor:
        if not self.stems:
            return to_tokens(levels)
        for stem in self.stems:
            if isinstance(stem, ModulatedDeformConv2dPack):
                tokens = stem.forward_levels(levels)
            else:
                tokens = to_tokens([stem(level) for level in levels])
            levels = to_levels(tokens, sizes)
        return tokens

    def _fused_positions(self, x: Tensor, sizes: list[int]) -> Tensor:
        """Makes two streams of one."""
        stacks = {"both": joined([self.class_position, self.box_position], RESIDUAL)}
        return depthwise(x, *fold_layers(x, stacks)["both"], sizes)[0].unflatten(2, (2, -1))


def _new_stem(channels: int, deformable: bool) -> nn.Module:
    if not deformable:
        return initialised(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
    stem = ModulatedDeformConv2dPack(channels, channels, 3, padding=1, bias=False)
    bound = (9 * channels) ** -0.5
    nn.init.uniform_(stem.weight, -bound, bound)
    initialised(stem.conv_offset)
    return stem


def _is_stem(stem: object, channels: int) -> bool:
    if not is_stock(stem, ModulatedDeformConv2dPack):
        return is_conv(stem, channels, channels, 3, bias=False)
    return (
        keeps_size(stem, 3)
        and has_parameters(stem, (channels, channels, 3, 3), bias=False)
        and is_conv(layers_of(stem).get("conv_offset"), channels, 3 * 9, 3)
    )


def _is_dat(block: object, channels: int) -> bool:
    return (
        is_stock(block, DualAxialTransformer)
        and block.channels == channels
        and block.recognises_itself()
    )
