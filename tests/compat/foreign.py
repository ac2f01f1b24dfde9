"""Our own small imitations of how other projects write and call these operators."""

import functools

import torch
import torchvision
from torch import nn
from torch.nn.functional import grid_sample
from torchvision.ops import deform_conv2d
from torchvision.ops import deform_conv2d as renamed

from tests.ops.test_dcnv3 import tap_by_tap

SHAPES = [(4, 6), (2, 3)]


def named(name):
    """Several projects give one name to different functions."""

    def rename(function):
        function.__name__ = name
        return function

    return rename


def sample_levels(levels, shapes, locations, weights, points, **options):
    """From a `(B, heads, D, H·W)` value for each level, to `(B, heads·D, Q)`."""
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(points, dim=2)
    options = {"align_corners": False, **options}
    samples = [
        grid_sample(level.flatten(0, 1).unflatten(2, (int(h), int(w))), grid, **options)
        for level, (h, w), grid in zip(levels, shapes, grids, strict=True)
    ]
    total = (torch.cat(samples, dim=3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return total.unflatten(0, (len(locations), -1)).flatten(1, 2)


def levels_of(value, shapes):
    return value.permute(0, 2, 3, 1).split([int(h * w) for h, w in shapes], dim=3)


def attend(value, shapes, locations, weights, **options):
    _, _, _, levels, points, _ = locations.shape
    samples = locations.flatten(3, 4), weights.flatten(3), [points] * levels
    return sample_levels(levels_of(value, shapes), shapes, *samples, **options).mT.contiguous()


def ms_deform_attn_core_pytorch(value, shapes, locations, weights):
    return attend(value, shapes, locations, weights)


def multi_scale_deformable_attn_pytorch(value, shapes, locations, weights):
    samples = (x.unflatten(3, (len(shapes), -1)) for x in (locations, weights))
    return attend(value, shapes, *samples)


@named("ms_deform_attn_core_pytorch")
def pixels_last(value, shapes, locations, weights, value_spatial_shapes_hw=None, mode="bilinear"):
    shapes = value_spatial_shapes_hw or shapes
    return attend(value.permute(0, 3, 1, 2), shapes, locations, weights, mode=mode)


def deformable_attention_core_func_v2(levels, shapes, locations, weights, points, method="default"):
    mode = "bilinear" if method == "default" else "nearest"
    return sample_levels(levels, shapes, locations, weights, points, mode=mode).mT


@named("deformable_attention_core_func_v2")
def ragged(value, shapes, locations, weights, points):
    return sample_levels(levels_of(value, shapes), shapes, locations, weights, points).mT


def dcnv3_core_pytorch(input, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, groups, width, scale):
    window = (kh, kw), (sh, sw), (ph, pw), (dh, dw)
    return tap_by_tap(input, offset, mask, *window, scale, False).contiguous()


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2d(4, 18, 3, padding=1)
        self.weight = nn.Parameter(torch.randn(6, 4, 3, 3))

    def arguments(self, x):
        return x, self.offset(x), self.weight, None, 1, 1


class ByKeyword(Convolution):
    def forward(self, x):
        return deform_conv2d(weight=self.weight, input=x, offset=self.offset(x), padding=1)


class ByAttribute(Convolution):
    def forward(self, x):
        return torchvision.ops.deform_conv2d(*self.arguments(x))


class RenamedInAComprehension(Convolution):
    def forward(self, x):
        return [renamed(*self.arguments(x * scale)) for scale in (1, 2)]


class ImportsTheFunctionLate(Convolution):
    def forward(self, x):
        from torchvision.ops import deform_conv2d, nms  # noqa: F401

        return deform_conv2d(*self.arguments(x))


class ImportsTheModuleLate(Convolution):
    def forward(self, x):
        import torchvision.ops.deform_conv as operators

        return operators.deform_conv2d(*self.arguments(x))


def helper(arguments):
    return deform_conv2d(*arguments)


class ThroughHelpers(Convolution):
    def forward(self, x):
        return self.convolve(self.arguments(x))

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def convolve(arguments):
        return helper(arguments)


class ThroughSuper(ByAttribute):
    def forward(self, x):
        return super().forward(x) + deform_conv2d(*self.arguments(2 * x))


class InAnAttribute(Convolution):
    def __init__(self):
        super().__init__()
        self.convolve = deform_conv2d

    def forward(self, x):
        return self.convolve(*self.arguments(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.offsets = nn.Linear(4, 16), nn.Linear(4, 2 * 6 * 3)

    def arguments(self, x):
        """With two heads, and three points on each level."""
        tokens = x.flatten(2).mT
        samples = self.offsets(tokens[:, :5]).unflatten(2, (2, 2, 3, 3))
        value = self.value(tokens[:, :30]).unflatten(2, (2, 8))
        return value, SHAPES, samples[..., :2].sin(), samples[..., 2]

    def merged(self, x):
        value, shapes, locations, weights = self.arguments(x)
        return value, shapes, locations.flatten(3, 4), weights.flatten(3)


class SixAxes(Attention):
    def forward(self, x):
        return ms_deform_attn_core_pytorch(*self.arguments(x))


class FiveAxes(Attention):
    def forward(self, x):
        return multi_scale_deformable_attn_pytorch(*self.merged(x))


class PixelsLast(Attention):
    mode = "bilinear"

    def forward(self, x):
        value, shapes, locations, weights = self.arguments(x)
        samples = locations, weights.flatten(3)
        return pixels_last(value.permute(0, 2, 3, 1), None, *samples, shapes, mode=self.mode)


class Ragged(Attention):
    def forward(self, x):
        return ragged(*self.merged(x), [4, 2])


class LevelList(Attention):
    def __init__(self, method="default"):
        super().__init__()
        self.core = functools.partial(deformable_attention_core_func_v2, method=method)

    def forward(self, x):
        value, shapes, *samples = self.merged(x)
        return self.core(levels_of(value, shapes), shapes, *samples, [4, 2])


class OnlyForward(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, *arguments):
        return ms_deform_attn_core_pytorch(*arguments)


class InAnAutogradFunction(Attention):
    def forward(self, x):
        return OnlyForward.apply(*self.arguments(x))


class DCNv3(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.mask = nn.Linear(4, 36), nn.Linear(4, 18)

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        return dcnv3_core_pytorch(x, self.offset(x), self.mask(x), 3, 3, *[1] * 6, 2, 2, 1.5)


# Each style, and the kernels that should come to serve it.
STYLES = {
    **dict.fromkeys([*Convolution.__subclasses__(), ThroughSuper], "deform_conv"),
    **dict.fromkeys([SixAxes, FiveAxes, PixelsLast, Ragged, LevelList], "deform_attn"),
    DCNv3: "dcnv3",
}
