import torch

from tests.ops.cases.case import Case
from tests.ops.cases.deform_conv import between_pixels
from unihead_ops import dcnv3, reference


def make(
    batch,
    height,
    width,
    groups=2,
    group_channels=16,
    kernel_size=(3, 3),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    offset_scale=1,  # With dynamic=True, a float argument makes torch.compile start over once.
    remove_center=False,
):
    """With an `offset_scale` of 1, 2 or 3, no sample is near a whole pixel."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    probe = (torch.empty(1, 1, *size, device="meta") for size in [(height, width), kernel_size])
    pixels = batch, *torch.conv2d(*probe, **window).shape[2:]
    entries = groups * (kernel_size[0] * kernel_size[1] - remove_center)
    return {
        "input": torch.randn(batch, height, width, groups * group_channels),
        "offset": between_pixels(2 * torch.randn(*pixels, 2 * entries)) / offset_scale,
        "mask": torch.rand(*pixels, entries),
        "kernel_size": kernel_size,
        **window,
        "offset_scale": offset_scale,
        "remove_center": remove_center,
    }


CASE = Case(dcnv3, reference.dcnv3, make, precise=("offset", "mask"))
