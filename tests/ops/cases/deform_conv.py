import torch

from tests.ops.cases.case import Case
from unihead_ops import deform_conv2d, reference


def between_pixels(positions):
    """Moves positions away from whole pixels, where the derivative jumps and oracles disagree."""
    return positions.floor() + 0.1 + 0.8 * (positions - positions.floor())


def make(
    batch,
    height,
    width,
    channels=32,
    out_channels=32,
    kernel=(3, 3),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    groups=1,
    offset_groups=1,
    bias=True,
    mask=True,
):
    weight = torch.randn(out_channels, channels // groups, *kernel)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    probe = torch.empty(1, 1, height, width, device="meta"), weight[:1, :1].to("meta")
    out_size = torch.conv2d(*probe, **window).shape[2:]
    taps = offset_groups * kernel[0] * kernel[1]
    return {
        "input": torch.randn(batch, channels, height, width),
        "offset": between_pixels(2 * torch.randn(batch, 2 * taps, *out_size)),
        "weight": weight / weight[0].numel() ** 0.5,
        "bias": torch.randn(out_channels) if bias else None,
        "mask": torch.rand(batch, taps, *out_size) if mask else None,
        **window,
    }


CASE = Case(deform_conv2d, reference.deform_conv2d, make, precise=("offset", "mask"))
