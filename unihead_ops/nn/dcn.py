"""DCNv3 and DCNv4 as modules, with their authors' arguments, state dicts and initial values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unihead_ops._core.checks import check_floats, check_shape
from unihead_ops.nn._checks import check_count
from unihead_ops.ops.dcnv3 import dcnv3

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


def split_offset_mask(offset_mask: Tensor, groups: int, taps: int) -> tuple[Tensor, Tensor]:
    """DCNv4 holds each group's 2K offsets and then its K weights, and pads the whole."""
    by_group = offset_mask[..., : 3 * groups * taps].unflatten(-1, (groups, 3 * taps))
    offset, mask = by_group.split([2 * taps, taps], dim=-1)
    return offset.flatten(-2), mask.flatten(-2)


class _Permute(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


class _Sampler(nn.Module):
    """The window, and the gate between a pixel and its samples, which both versions have."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        stride: int,
        pad: int,
        dilation: int,
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        check_count("group", group, least=1)
        check_count("channels", channels, least=1, multiple_of=group)
        check_count("kernel_size", kernel_size, least=1)
        if stride != 1 or 2 * pad != dilation * (kernel_size - 1):
            raise ValueError(
                f"kernel_size, stride, pad and dilation are {kernel_size, stride, pad, dilation}; "
                "expected stride = 1 and 2·pad = dilation·(kernel_size - 1), since the layer "
                "predicts offsets for each of the input's pixels"
            )
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.remove_center = offset_scale, remove_center
        self.taps = kernel_size**2 - remove_center
        self.center_feature_scale = center_feature_scale
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))

    def _sample(self, value: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.pad, self.dilation
        return dcnv3(value, offset, mask, *window, self.offset_scale, self.remove_center)

    def _gate(self, sampled: Tensor, value: Tensor, query: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return sampled
        weight, bias = self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        share = nn.functional.linear(query, weight, bias).sigmoid()[..., None]
        sampled, value = (x.unflatten(3, (self.group, -1)) for x in (sampled, value))
        return (sampled * (1 - share) + value * share).flatten(3)

    @staticmethod
    def _initialise(predictors: Sequence[nn.Linear], projections: Sequence[nn.Linear]) -> None:
        for layer in (*predictors, *projections):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        for layer in projections:
            nn.init.xavier_uniform_(layer.weight)


class DCNv3(_Sampler):
    """InternImage's layer, from `(B, H, W, channels)` to the same.

    `act_layer` is "GELU", "ReLU" or "SiLU", and `norm_layer` is "LN" or "BN".
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        window = kernel_size, stride, pad, dilation
        super().__init__(
            channels, *window, group, offset_scale, center_feature_scale, remove_center
        )
        if act_layer not in _ACTIVATIONS:
            raise ValueError(f"act_layer is {act_layer!r}; expected 'GELU', 'ReLU' or 'SiLU'")
        if norm_layer not in ("LN", "BN"):
            raise ValueError(f"norm_layer is {norm_layer!r}; expected 'LN' or 'BN'")
        to_channels_last = _Permute(0, 2, 3, 1)
        self.dw_conv = nn.Sequential(
            _depthwise(channels, kernel_size if dw_kernel_size is None else dw_kernel_size),
            nn.Sequential(to_channels_last, nn.LayerNorm(channels, eps=1e-6))
            if norm_layer == "LN"
            else nn.Sequential(nn.BatchNorm2d(channels), to_channels_last),
            _ACTIVATIONS[act_layer](),
        )
        self.offset = nn.Linear(channels, 2 * group * self.taps)
        self.mask = nn.Linear(channels, group * self.taps)
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """InternImage calls this by name, after it has initialised every linear layer."""
        self._initialise([self.offset, self.mask], [self.input_proj, self.output_proj])

    def forward(self, input: Tensor) -> Tensor:
        check_floats(input=input)
        check_shape("input", input, ("batch", "height", "width", self.channels))
        value, query = self.input_proj(input), self.dw_conv(input.permute(0, 3, 1, 2))
        mask = self.mask(query).unflatten(3, (self.group, self.taps)).softmax(4).flatten(3)
        sampled = self._sample(value, self.offset(query), mask)
        return self.output_proj(self._gate(sampled, value, query))


class DCNv4(_Sampler):
    """FlashInternImage's layer, from `(B, H·W, channels)` to the same.

    As its authors' does, it ignores other keywords, since their models pass DCNv3's too.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **_others: Any,
    ) -> None:
        window = kernel_size, stride, pad, dilation
        super().__init__(
            channels, *window, group, offset_scale, center_feature_scale, remove_center
        )
        self.dw_kernel_size, self.without_pointwise = dw_kernel_size, without_pointwise
        if dw_kernel_size is not None:
            self.offset_mask_dw = _depthwise(channels, dw_kernel_size)
        self.offset_mask = nn.Linear(channels, -(-3 * group * self.taps // 8) * 8)
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=output_bias)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """FlashInternImage calls this by name, after it has initialised every linear layer."""
        projections = [] if self.without_pointwise else [self.value_proj, self.output_proj]
        self._initialise([self.offset_mask], projections)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """`shape` is the map's `(H, W)`. Without it, the map is square."""
        check_floats(input=input)
        check_shape("input", input, ("batch", "pixels", self.channels))
        pixels = input.shape[1]
        height, width = [round(int(pixels) ** 0.5)] * 2 if shape is None else shape
        if height * width != pixels:
            raise ValueError(f"shape is {shape}; expected the (H, W) of input's {pixels} pixels")
        query = input.unflatten(1, (height, width))
        value = query if self.without_pointwise else self.value_proj(query)
        if self.dw_kernel_size is not None:
            query = self.offset_mask_dw(query.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        offset, mask = split_offset_mask(self.offset_mask(query), self.group, self.taps)
        sampled = self._sample(value, offset, mask)
        output = self._gate(sampled, value, sampled).flatten(1, 2)
        return output if self.without_pointwise else self.output_proj(output)


def _depthwise(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=(size - 1) // 2, groups=channels)
