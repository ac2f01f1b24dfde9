"""Realistic arguments for each operator, as keywords."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Arguments = dict[str, Any]
Shape = tuple[int, int]
# Trained models look a few pixels around. Scattered samples, anywhere on the map, defeat caches.
Offsets = Literal["local", "scattered"]
LOCAL_DEVIATION = 2.0


def pyramid(height: int, width: int, levels: int = 5) -> list[Shape]:
    """The sizes of an image's feature maps, from stride 8 up."""
    return [(-(-height // (8 << level)), -(-width // (8 << level))) for level in range(levels)]


@dataclass(frozen=True)
class Inputs:
    """Makes leaves that want gradients. Features have `dtype`, and coordinates are float32."""

    device: torch.device
    dtype: torch.dtype
    batch: int

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=self.device)).to(self.dtype).requires_grad_()

    def feature_map(self, shape: Shape, channels: int, channels_last: bool) -> Tensor:
        return _laid_out(self.normal(self.batch, channels, *shape), channels_last)

    def deform_conv2d(
        self,
        shape: Shape,
        channels: int = 256,
        offsets: Offsets = "local",
        channels_last: bool = False,
        out_channels: int | None = None,
        kernel: int = 3,
        stride: int = 1,
        groups: int = 1,
        offset_groups: int = 1,
    ) -> Arguments:
        out_channels = out_channels or channels
        centres = self._centres(shape)[::stride, ::stride].flip(-1).permute(2, 0, 1)
        taps = (self.batch, offset_groups * kernel**2)
        size = centres.new_tensor(shape)[:, None, None]
        positions = _positions(centres.expand(*taps, -1, -1, -1), size, offsets)
        offset = (positions - centres * size).flatten(1, 2)
        mask = torch.rand(*taps, *centres.shape[1:], device=self.device)
        depth = channels // groups * kernel**2
        weight = self.normal(out_channels, channels // groups, kernel, kernel, scale=depth**-0.5)
        return {
            "input": self.feature_map(shape, channels, channels_last),
            "offset": _laid_out(offset, channels_last),
            "weight": _laid_out(weight, channels_last),
            "mask": _laid_out(mask, channels_last),
            "stride": (stride, stride),
            "padding": (kernel // 2, kernel // 2),
        }

    def ms_deform_attn(
        self,
        shapes: Sequence[Shape],
        queries: int | None = None,
        offsets: Offsets = "local",
        heads: int = 8,
        head_size: int = 32,
        points: int = 4,
    ) -> Arguments:
        """Without `queries`, each pixel is one, as in an encoder."""
        pixels = torch.cat([self._centres(shape).flatten(0, 1) for shape in shapes])
        centres = pixels if queries is None else torch.rand(queries, 2, device=self.device)
        samples = (self.batch, len(centres), heads, len(shapes), points)
        table = torch.tensor(shapes, device=self.device)
        size = table.flip(1)[:, None]
        positions = _positions(centres[:, None, None, None].expand(*samples, 2), size, offsets)
        weights = torch.randn(samples, device=self.device).flatten(3).softmax(3).view(samples)
        return {
            "value": self.normal(self.batch, len(pixels), heads, head_size),
            "spatial_shapes": table,
            "level_start_index": table.prod(1).cumsum(0) - table.prod(1),
            "sampling_locations": ((positions + 0.5) / size).contiguous().requires_grad_(),
            "attention_weights": weights.requires_grad_(),
        }

    def dcnv3(self, shape: Shape, channels: int = 64, group_channels: int = 16) -> Arguments:
        entries = (self.batch, *shape, 9 * channels // group_channels)
        origins = torch.zeros(*entries, 2, device=self.device).flatten(3)
        return {
            "input": self.normal(self.batch, *shape, channels),
            "offset": _positions(origins, origins, "local").requires_grad_(),
            "mask": torch.rand(entries, device=self.device).requires_grad_(),
            "padding": 1,
        }

    def dual_axial_attention(self, shape: Shape, heads: int = 8, head_size: int = 16) -> Arguments:
        """Views of one projection, as in a DAT block."""
        projection = self.normal(self.batch, *shape, 5, heads, head_size).detach()
        return {
            "q": projection[:, :, :, 0:4:2].requires_grad_(),
            "k": projection[:, :, :, 1:4:2].requires_grad_(),
            "v": projection[:, :, :, 4].requires_grad_(),
            "cab_weight": self.normal(2, heads * head_size, 3, 3, scale=0.3),
            "cab_bias": self.normal(2, heads * head_size),
        }

    def channel_attention(self, shape: Shape, heads: int = 2, head_size: int = 128) -> Arguments:
        tokens = (self.batch, shape[0] * shape[1], heads, head_size)
        temperature = torch.full((heads,), 8.0, device=self.device, dtype=self.dtype)
        features = {name: self.normal(*tokens) for name in "qkv"}
        return {**features, "temperature": temperature.requires_grad_()}

    def _centres(self, shape: Shape) -> Tensor:
        """Each pixel's `(x, y)`, as a fraction of the map."""
        y, x = (torch.arange(size, device=self.device) / size for size in shape)
        return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


def _positions(centres: Tensor, size: Tensor, offsets: Offsets) -> Tensor:
    """Positions in pixels. None is near a whole one, where a derivative depends on rounding."""
    if offsets == "local":
        positions = centres * size + LOCAL_DEVIATION * torch.randn_like(centres)
    else:
        positions = torch.rand_like(centres) * size
    return positions.floor() + (positions - positions.floor()).clamp(0.01, 0.99)


def _laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return tensor.detach().contiguous(memory_format=layout).requires_grad_()


def leaves(arguments: Arguments) -> list[Tensor]:
    return [v for v in arguments.values() if isinstance(v, Tensor) and v.requires_grad]
