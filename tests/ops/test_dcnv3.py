"""dcnv3 against its definition, tap by tap, and against the deformable convolution."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import grid_sample

from tests.ops.cases.dcnv3 import CASE, make
from tests.ops.compare import FEATURE_TYPES, assert_accurate, assert_same, convert, run
from unihead_ops import dcnv3, reference


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def windows(draw):
    remove_center = draw(st.booleans())
    kernel = draw(st.sampled_from([(3, 3), (5, 5)]) if remove_center else pairs(1, 4))
    dilation = draw(pairs(1, 2))
    return {
        "batch": draw(st.integers(1, 2)),
        "height": dilation[0] * kernel[0] + draw(st.integers(1, 4)),
        "width": dilation[1] * kernel[1] + draw(st.integers(1, 6)),
        "groups": draw(st.integers(1, 3)),
        "group_channels": draw(st.sampled_from([1, 5, 16, 40])),
        "kernel_size": kernel,
        "stride": draw(pairs(1, 3)),
        "padding": draw(pairs(0, 2)),
        "dilation": dilation,
        "offset_scale": draw(st.sampled_from([1.0, 2.0, 3.0])),
        "remove_center": remove_center,
    }


def tap_by_tap(
    input, offset, mask, kernel_size, stride, padding, dilation, offset_scale, remove_center
):
    taps = [(j, i) for i, j in product(range(kernel_size[1]), range(kernel_size[0]))]
    if remove_center:
        taps.remove((kernel_size[0] // 2, kernel_size[1] // 2))
    groups = mask.shape[3] // len(taps)
    outputs = torch.meshgrid(*map(torch.arange, mask.shape[1:3]), indexing="ij")
    sums = []
    for group, maps in enumerate(input.permute(0, 3, 1, 2).chunk(groups, dim=1)):
        total = 0
        for entry, tap in enumerate(taps, start=group * len(taps)):
            grid = []
            for axis in (1, 0):
                c = dilation[axis] * (kernel_size[axis] - 1) // 2
                shift = tap[axis] * dilation[axis] - c + offset[..., 2 * entry + 1 - axis]
                position = outputs[axis] * stride[axis] - padding[axis] + c + shift * offset_scale
                grid.append((2 * position + 1) / maps.shape[2 + axis] - 1)
            samples = grid_sample(maps, torch.stack(grid, dim=-1), align_corners=False)
            total = total + mask[:, None, :, :, entry] * samples
        sums.append(total)
    return torch.cat(sums, dim=1).permute(0, 2, 3, 1)


@given(window=windows(), dtype=st.sampled_from(FEATURE_TYPES))
def test_random_windows_match_the_definition(backend, window, dtype):
    torch.manual_seed(0)
    arguments = convert(make(**window), backend.device, dtype, CASE.precise)
    assert_accurate(dcnv3, reference.dcnv3, arguments, tap_by_tap)


@pytest.mark.parametrize("function", [dcnv3, reference.dcnv3], ids=["fused", "eager"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": (2, 3), "stride": (2, 1), "dilation": (1, 2), "offset_scale": 0.7},
        {"kernel_size": (13, 13), "padding": (6, 6), "remove_center": True, "groups": 1},
    ],
    ids=["a fractional scale", "more taps than a block"],
)
def test_other_windows(device_backend, function, window):
    arguments = make(1, 5, 6, **window)
    expected = run(tap_by_tap, convert(arguments, dtype=torch.float64))
    assert_same(run(function, convert(arguments, device_backend.device)), expected, 1e-4)


def test_zero_offsets_get_the_convolutions_gradient(device_backend):
    """Training starts there, on the kink, where the derivative is the right-hand one."""

    def as_convolution(input, offset, mask):
        # From x outermost and (dx, dy), to y outermost and (dy, dx).
        offset = offset.unflatten(3, (3, 3, 2)).transpose(3, 4).flip(5).flatten(3)
        mask = mask.unflatten(3, (3, 3)).transpose(3, 4).flatten(3)
        input, offset, mask = (x.permute(0, 3, 1, 2) for x in (input, offset, mask))
        output = reference.deform_conv2d(
            input, offset, torch.ones(16, 1, 3, 3), None, 1, 1, 1, mask
        )
        return output.permute(0, 2, 3, 1)

    made = make(2, 5, 7, groups=1)
    tensors = {"input": made["input"], "offset": 0 * made["offset"], "mask": made["mask"]}
    actual = run(dcnv3, convert(tensors, device_backend.device) | {"padding": 1})
    assert_same(actual, run(as_convolution, convert(tensors)))


def test_the_result_may_be_changed_in_place(device_backend):
    arguments = CASE.arguments(device_backend.device)
    actual = run(lambda **arguments: dcnv3(**arguments).relu_(), arguments)
    assert_same(actual, run(lambda **arguments: dcnv3(**arguments).relu(), arguments))


def test_the_scale_is_a_number():
    with pytest.raises(TypeError, match="offset_scale is '2'; expected a number"):
        dcnv3(**make(1, 3, 3) | {"offset_scale": "2"})
