import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.cases.deform_conv import CASE, make
from tests.ops.compare import (
    FEATURE_TYPES,
    assert_accurate,
    assert_same,
    convert,
    run,
    using_threads,
)
from unihead_ops import deform_conv2d, reference, use_backend
from unihead_ops._backends.libraries import INSTRUCTION_SETS

FORMS = pytest.mark.parametrize("form", ["fused", "eager"])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def shapes(draw):
    kernel, dilation, padding = draw(pairs(1, 3)), draw(pairs(1, 2)), draw(pairs(0, 2))
    groups, offset_groups = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 3), (2, 3), (4, 2)]))
    smallest = [
        max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    return {
        "batch": draw(st.integers(1, 3)),
        "height": smallest[0] + draw(st.integers(0, 8)),
        "width": smallest[1] + draw(st.integers(0, 12)),
        "channels": groups * offset_groups * draw(st.sampled_from([1, 3, 8, 17, 32])),
        "out_channels": groups * draw(st.sampled_from([1, 5, 16, 40])),
        "kernel": kernel,
        "stride": draw(pairs(1, 2)),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "offset_groups": offset_groups,
        "bias": draw(st.booleans()),
        "mask": draw(st.booleans()),
    }


@given(shape=shapes(), dtype=st.sampled_from(FEATURE_TYPES))
def test_random_shapes_match_the_reference(backend, shape, dtype):
    torch.manual_seed(0)
    arguments = convert(make(**shape), backend.device, dtype, CASE.precise)
    assert_accurate(deform_conv2d, reference.deform_conv2d, arguments)


@given(shape=shapes())
def test_the_reference_matches_torchvision(shape):
    arguments = convert(make(**shape), dtype=torch.float64)
    expected = run(torchvision.ops.deform_conv2d, arguments)
    assert_same(run(reference.deform_conv2d, arguments), expected, 1e-12)


@pytest.mark.parametrize(
    "shape",
    [
        {"channels": 200, "out_channels": 90, "offset_groups": 5},
        {"channels": 144, "out_channels": 144, "groups": 144},
        {"channels": 3, "out_channels": 16, "kernel": (5, 5), "stride": (2, 2)},
    ],
    ids=["several-blocks", "depthwise", "stem"],
)
def test_matches_torchvision(backend, shape):
    arguments = make(1, 9, 13, **shape)
    expected = run(torchvision.ops.deform_conv2d, convert(arguments, dtype=torch.float64))
    assert_same(run(deform_conv2d, convert(arguments, backend.device)), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((3, 2, 3), {"channels": 40, "out_channels": 110, "offset_groups": 2}),
        ((1, 9, 12), {"channels": 600, "out_channels": 510, "groups": 3, "bias": False}),
        ((2, 9, 13), {"channels": 16, "out_channels": 5, "offset_groups": 2}),
        ((1, 9, 13), {"channels": 7, "out_channels": 70, "kernel": (5, 5)}),
    ],
    ids=["few-pixels", "slabs-across-groups", "narrow", "narrow-in-two-runs"],
)
@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
def test_cpu_paths_for_few_pixels_and_few_channels(backend, size, shape, layout):
    arguments = make(*size, **shape)
    expected = run(torchvision.ops.deform_conv2d, convert(arguments, dtype=torch.float64))
    arguments["weight"] = arguments["weight"].contiguous(memory_format=layout)
    with using_threads(3):
        assert_same(run(deform_conv2d, convert(arguments)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        {"channels": 16, "out_channels": 9, "offset_groups": 2},
        {"channels": 5, "out_channels": 5, "groups": 5, "offset_groups": 5},
        {"channels": 167, "out_channels": 21, "kernel": (1, 3)},
    ],
    ids=["narrow-groups", "single-channels", "ragged-planes"],
)
@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
def test_cpu_tasks_that_share_an_image_or_span_two(backend, shape, layout, dtype):
    arguments = make(2, 23, 29, **shape)
    arguments["offset"] *= 3  # Far into the other tasks' rows.
    for name in ("input", "offset", "mask", "weight"):
        arguments[name] = arguments[name].contiguous(memory_format=layout)
    with using_threads(7):
        arguments = convert(arguments, dtype=dtype, precise=CASE.precise)
        assert_accurate(deform_conv2d, reference.deform_conv2d, arguments)


def test_zero_offsets_give_a_plain_convolution(backend):
    arguments = convert(make(2, 1, 1, mask=False), backend.device)
    arguments["offset"] = torch.zeros_like(arguments["offset"])
    plain = [arguments[name].cpu() for name in ("input", "weight", "bias")]
    torch.testing.assert_close(deform_conv2d(**arguments).cpu(), torch.conv2d(*plain, padding=1))


def sample_row(device, positions):
    """Samples the row 10, 30, 70 at each x position. Returns the values and their derivatives."""
    row = torch.tensor([10.0, 30.0, 70.0], device=device).expand(len(positions), 1, 1, 3)
    x = torch.tensor(positions, device=device, requires_grad=True)
    offset = torch.stack([torch.zeros_like(x), x], dim=1)[..., None, None]
    values = deform_conv2d(row, offset, torch.ones(1, 1, 1, 1, device=device), stride=3).flatten()
    return values.tolist(), torch.autograd.grad(values.sum(), x)[0].tolist()


@FORMS
def test_whole_pixels_take_the_right_hand_derivative(backend, form):
    with use_backend(form):
        values, slopes = sample_row(backend.device, [-1.0, -0.5, 0.0, 1.0, 2.0, 2.5, 3.0])
    assert values == [0, 5, 10, 30, 70, 35, 0]
    assert slopes == [0, 10, 20, 40, -70, -70, 0]


@FORMS
@pytest.mark.parametrize("channels", [1, 32])
def test_returns_the_memory_format_of_its_input(device_backend, form, channels):
    arguments = convert(make(2, 5, 7, channels=channels), device_backend.device)
    for layout in (torch.contiguous_format, torch.channels_last):
        input = torch.empty_like(arguments["input"], memory_format=layout).normal_()
        with use_backend(form):
            output = deform_conv2d(**{**arguments, "input": input})
        expected = layout if channels > 1 else torch.contiguous_format
        assert output.is_contiguous(memory_format=expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"offset": torch.zeros(2, 18, 6, 7)},
            ValueError,
            r"offset .*\(2, 18, 6, 7\).*\(2, 18, 5, 7\)",
        ),
        ({"offset": torch.zeros(2, 20, 5, 7)}, ValueError, "offset has 20 channels; expected 18"),
        ({"offset": torch.zeros(2, 54, 5, 7)}, ValueError, "divides the input's 32 channels"),
        ({"offset": None}, TypeError, "offset is a NoneType"),
        ({"mask": torch.zeros(2, 8, 5, 7)}, ValueError, r"mask .*\(2, 8, 5, 7\).*\(2, 9, 5, 7\)"),
        ({"weight": torch.zeros(32, 5, 3, 3)}, ValueError, r"weight has shape \(32, 5, 3, 3\)"),
        ({"weight": torch.zeros(3, 16, 3, 3)}, ValueError, "3 output channels.*2 groups"),
        ({"weight": torch.zeros(32, 32, 9, 9)}, ValueError, "input is 5×7.*9×9 kernel"),
        ({"bias": torch.zeros(32).half()}, TypeError, "bias has type torch.float16.*float32"),
        ({"stride": 0}, ValueError, "stride is 0; expected at least 1"),
        ({"padding": "same"}, TypeError, "padding is 'same'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        deform_conv2d(**{**make(2, 5, 7), **change})


def test_a_map_past_the_limit_is_refused():
    arguments = {**make(1, 5, 7), "input": torch.empty(1, 32, 2**16, 2**15, device="meta")}
    with pytest.raises(ValueError, match="input is 65536×32768"):
        deform_conv2d(**convert(arguments, "meta"))
