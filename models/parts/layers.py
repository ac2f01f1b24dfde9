"""Small layers that necks and heads share, with the papers' initial values."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH = 256

_Layer = TypeVar("_Layer", nn.Conv2d, nn.Linear)


def conv_block(
    inputs: int,
    kernel: int,
    *,
    stride: int = 1,
    norm: bool = False,
    bias: bool | None = None,
    std: float | None = None,
) -> nn.Sequential:
    """A convolution to `WIDTH` channels, then GroupNorm if `norm`.

    It has a bias unless there is a norm. Weights are normal with `std`, or else Xavier-uniform.
    """
    bias = not norm if bias is None else bias
    conv = _initialized(nn.Conv2d(inputs, WIDTH, kernel, stride, kernel // 2, bias=bias), std)
    block = nn.Sequential(OrderedDict(conv=conv))
    if norm:
        block.add_module("norm", nn.GroupNorm(32, WIDTH))
    return block


def head_conv(outputs: int, kernel: int = 3, inputs: int = WIDTH) -> nn.Conv2d:
    """A plain convolution of a head: N(0, 0.01²) with zero bias."""
    return _initialized(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), std=0.01)


def _initialized(conv: nn.Conv2d, std: float | None) -> nn.Conv2d:
    if std is None:
        nn.init.xavier_uniform_(conv.weight)
    else:
        nn.init.normal_(conv.weight, std=std)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def with_class_prior(layer: _Layer, probability: float = 0.01) -> _Layer:
    """Starts every class as unlikely, so that the background does not swamp the first steps."""
    assert layer.bias is not None
    nn.init.constant_(layer.bias, math.log(probability / (1 - probability)))
    return layer


def prepare_convolutions(model: nn.Module) -> None:
    """Readies every convolution of a model for channels-last maps of any size."""
    for conv in model.modules():
        if not isinstance(conv, nn.Conv2d):
            continue
        if conv.groups != conv.in_channels:  # Otherwise each call would reorder the weights.
            conv.to(memory_format=torch.channels_last)
        if _halves_width(conv):
            conv.register_forward_pre_hook(_widen_single_column)  # Pickles hold this name.


def _halves_width(conv: nn.Conv2d) -> bool:
    return conv.stride[1] == 2 and 1 < conv.kernel_size[1] == 2 * int(conv.padding[1]) + 1


def _widen_single_column(conv: Any, inputs: tuple[Tensor]) -> Tensor | None:
    """Spells out one column of the zero padding, which leaves the result as it was.

    On a CPU in bfloat16, PyTorch 2.14 returns uninitialised memory in the weight's gradient of a
    padded convolution of stride 2, if its input is one column wide.
    """
    (x,) = inputs
    is_at_risk = conv.training and x.is_cpu and x.shape[3] == 1 and _halves_width(conv)
    return F.pad(x, (0, 1)) if is_at_risk else None


def flatten_levels(levels: Sequence[Tensor], width: int) -> Tensor:
    """NCHW levels as one `(B, A, width)` tensor, where a cell holds `C / width` candidates."""
    return torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, width) for x in levels], 1)


class LevelScales(nn.Module):
    """A learnt factor for each pyramid level, since all levels share one box predictor."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.factors = nn.ParameterList(torch.ones(()) for _ in range(levels))

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [x.float() * factor for x, factor in zip(levels, self.factors, strict=True)]
