"""The locality block of a CIT: a norm, and a chain of depthwise convolutions."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unihead_ops._core.levels import level_tokens
from unihead_ops._core.torch_private import add_to_each, copy_each, layers_of
from unihead_ops.nn._folding import batch_norms, joined
from unihead_ops.nn._layers import (
    LevelBatchNorm,
    ResidualSum,
    is_batch_norm,
    new_depthwise,
    running_buffers,
)
from unihead_ops.nn._recognition import is_depthwise, is_layer_norm, members
from unihead_ops.ops.tower.depthwise import depthwise
from unihead_ops.ops.tower.fold_layers import Layer, Stack
from unihead_ops.ops.tower.layer_norm import add_layer_norm

LocalityForm = Literal["released", "paper"]
# The size of each convolution, and how many of them GELU and BatchNorm follow.
_LOCALITY_FORMS = {"released": ((1, 3, 3, 1), 3), "paper": ((1, 3, 1), 0)}


class LocalityBlock(nn.Module):
    """LayerNorm and a chain of depthwise convolutions, on `(B, H, W, C)`.

    As released, the kernels are 1, 3, 3 and 1 wide, with GELU and BatchNorm between them.
    In the paper they are 1, 3 and 1 wide, with nothing between them.
    """

    def __init__(self, channels: int, form: LocalityForm) -> None:
        super().__init__()
        kernels, norms = _LOCALITY_FORMS[form]
        self.norm = nn.LayerNorm(channels)
        self.convs = nn.ModuleList(new_depthwise(channels, size) for size in kernels)
        self.batch_norms = nn.ModuleList(LevelBatchNorm(channels) for _ in range(norms))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x).permute(0, 3, 1, 2)
        for index, conv in enumerate(self.convs):
            x = conv(x)
            if index < len(self.batch_norms):
                x = self.batch_norms[index](F.gelu(x))
        return x.permute(0, 2, 3, 1)

    def recognises_itself(self, channels: int) -> bool:
        layers = layers_of(self)
        convs, norms = members(layers["convs"]), members(layers["batch_norms"])
        kernels, count = _LOCALITY_FORMS["released" if norms else "paper"]
        return (
            (len(convs), len(norms)) == (len(kernels), count)
            and is_layer_norm(layers.get("norm"), channels)
            and all(map(is_depthwise, convs, [channels] * len(convs), kernels))
            and all(is_batch_norm(norm, channels) for norm in norms)
        )

    def launch_settings(self) -> list[object]:
        layers = layers_of(self)
        norms = members(layers["batch_norms"])
        return [layers["norm"].eps, *[(norm.training, norm.momentum, norm.eps) for norm in norms]]

    def statistics(self) -> list[Tensor]:
        norms = members(layers_of(self)["batch_norms"])
        return [buffer for norm in norms for buffer in running_buffers(norm)]


def locality_stacks(blocks: Sequence[LocalityBlock]) -> dict[str, Stack]:
    """Each link's convolution, and the norm before it if there is one."""
    stacks = {"norm 0": joined([block.norm for block in blocks])}
    for index, convs in enumerate(_across(blocks, "convs")):
        stacks[f"conv {index}"] = joined(convs)
    for index, norms in enumerate(_across(blocks, "batch_norms")):
        stacks[f"norm {index + 1}"] = batch_norms(norms)
    return stacks


def fused_locality(
    blocks: Sequence[LocalityBlock], layers: Mapping[str, Layer], x: ResidualSum, sizes: list[int]
) -> ResidualSum:
    """Each convolution applies the norm before it as it reads, and measures for the one after."""
    residual, normal = add_layer_norm(*x, eps=blocks[0].norm.eps)
    tokens, moments = normal.flatten(2), None
    norms = _across(blocks, "batch_norms")
    running = _RunningValues([each for each in norms if each[0].training])
    for index in range(len(blocks[0].convs)):
        scale, shift = layers.get(f"norm {index}", (None, None))
        link: dict[str, Any] = {"moments": moments, "scale": scale, "shift": shift}
        after = norms[index][0] if index < len(norms) else None
        if after is not None and after.training:
            link |= {"running": running.next(), "momentum": after.momentum, "eps": after.eps}
        results = depthwise(tokens, *layers[f"conv {index}"], sizes, gelu=after is not None, **link)
        tokens, moments = results[0], results[1] if "running" in link else None
        if "running" in link:
            running.updated.append(results[2])
    running.store(steps=len([n for n in level_tokens(sizes) if tokens.shape[0] * n != 1]))
    return ResidualSum(residual, tokens.view_as(residual))


def _across(blocks: Sequence[LocalityBlock], name: str) -> list[tuple[Any, ...]]:
    """For each place in the blocks' list of this name, every block's layer."""
    return list(zip(*[members(layers_of(block)[name]) for block in blocks], strict=True))


class _RunningValues:
    """Reads the buffers of all the BatchNorms in training at once, and writes them at once."""

    def __init__(self, norms: Sequence[Sequence[LevelBatchNorm]]) -> None:
        buffers = [[running_buffers(norm) for norm in link] for link in norms]
        self._values = [each[kind] for link in buffers for kind in range(2) for each in link]
        self._counters = [each[2] for link in buffers for each in link]
        self._before = torch.cat(self._values).view(len(norms), 2, -1).unbind() if norms else ()
        self.updated: list[Tensor] = []

    def next(self) -> Tensor:
        return self._before[len(self.updated)]

    def store(self, steps: int) -> None:
        if self.updated:
            width = self._values[0].shape[0]
            copy_each(
                self._values, [x for new in self.updated for x in new.view(-1, width).unbind()]
            )
            add_to_each(self._counters, steps)
