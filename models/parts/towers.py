"""The baseline that UniHead replaces."""

from collections.abc import Sequence

from torch import Tensor, nn

from unihead_models.parts.layers import WIDTH, conv_block


class ParallelTower(nn.Module):
    """Two separate stacks of 3×3 convolutions. Like `UniHead`, gives class and box features."""

    def __init__(self, depth: int, norm: bool) -> None:
        super().__init__()
        self.class_stack, self.box_stack = _stack(depth, norm), _stack(depth, norm)

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [self.class_stack(x) for x in levels], [self.box_stack(x) for x in levels]


def _stack(depth: int, norm: bool) -> nn.Sequential:
    blocks = [conv_block(WIDTH, 3, norm=norm, std=0.01) for _ in range(depth)]
    for block in blocks:
        block.add_module("relu", nn.ReLU(inplace=True))
    return nn.Sequential(*blocks)
