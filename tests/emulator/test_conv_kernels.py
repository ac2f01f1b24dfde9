"""Every variant and path of the CUDA convolution, against the float64 reference."""

from functools import partial

import pytest
import torch

from tests.emulator import EmulatedBackend
from tests.emulator.launches import record_launches
from tests.ops.cases.deform_conv import CASE, make
from tests.ops.compare import FEATURE_TYPES, assert_accurate, assert_same, convert, run
from tests.ops.test_survival_autograd import deterministic
from unihead_ops import deform_conv2d, reference, use_backend
from unihead_ops._backends import cuda as _cuda
from unihead_ops._core.levels import level_sizes, to_levels, to_tokens
from unihead_ops.ops.deform_conv import cuda
from unihead_ops.ops.deform_conv.op import deform_conv_levels

each_tile = pytest.mark.parametrize("tile", cuda.TILES, ids=lambda t: f"{t.pixels}x{t.outputs}")
PYRAMID = [(9, 19), (5, 4), (1, 1)]


def check(made, device, dtype, function=deform_conv2d, eager=reference.deform_conv2d):
    """Judges the worst element too, since a norm can hide one wrong pixel."""
    arguments = convert(made, device, dtype, CASE.precise)
    assert_accurate(function, eager, arguments)
    exact = run(eager, convert(arguments, "cpu", torch.float64))
    assert_same(run(function, arguments), exact, max(2e-5, 2 * torch.finfo(dtype).eps))


def check_forward(made, device, dtype):
    """One rounding of each sample, and one of the result."""
    arguments = convert(made, device, dtype, CASE.precise)
    with torch.no_grad(), record_launches() as launches:
        actual = deform_conv2d(**arguments)
        exact = reference.deform_conv2d(**convert(arguments, "cpu", torch.float64))
    assert "deform_conv_forward" in launches
    assert_same({"output": actual}, {"output": exact}, torch.finfo(dtype).eps)


@each_tile
@pytest.mark.parametrize(
    ("dtype", "layout", "outputs"),
    [(torch.float16, torch.channels_last, 8), (torch.bfloat16, torch.contiguous_format, 3)],
    ids=["float16-channels_last", "bfloat16-channels_first"],
)
def test_each_tile_with_every_edge_ragged(device, monkeypatch, tile, dtype, layout, outputs):
    monkeypatch.setattr(cuda, "TILES", (tile,))
    made = make(1, 9, 17, channels=72, out_channels=tile.outputs + outputs, kernel=(2, 3))
    made["input"] = made["input"].contiguous(memory_format=layout)
    check_forward(made, device, dtype)


def test_a_lone_output_may_have_any_stride(device):
    made = make(1, 3, 4, out_channels=1, kernel=(2, 1))
    arguments = convert(made, device, torch.float16, CASE.precise)
    expected = deform_conv2d(**arguments)
    weight = arguments["weight"].detach().contiguous(memory_format=torch.channels_last)
    arguments["weight"] = weight.as_strided(weight.shape, (1, *weight.stride()[1:]))
    assert torch.equal(deform_conv2d(**arguments), expected)


@pytest.mark.parametrize("tile", [cuda.TILES[0], cuda.TILES[-1]], ids=["large", "small"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": (1, 1), "padding": (0, 0), "channels": 64},  # Fewer steps than stages.
        {"channels": 160, "offset_groups": 2, "kernel": (1, 2), "mask": False, "bias": False},
        {"stride": (2, 1), "dilation": (1, 2), "padding": (0, 3)},
    ],
    ids=["one-step", "offset-groups", "strided"],
)
def test_tensor_core_geometries(device, monkeypatch, tile, options):
    monkeypatch.setattr(cuda, "TILES", (tile,))
    check_forward(make(2, 5, 6, **options), device, torch.float16)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"channels": 256}),  # A warp for each sample.
        (torch.float16, {"channels": 328, "kernel": (1, 2)}),  # Two passes, the second ragged.
        (torch.float32, {"channels": 136, "kernel": (2, 1)}),
        (torch.float32, {"channels": 37, "kernel": (2, 2)}),  # A channel a lane.
        (torch.float16, {"channels": 3, "out_channels": 5}),
        (torch.float16, {"channels": 48, "out_channels": 6, "groups": 2, "offset_groups": 3}),
        (torch.float32, {"channels": 24, "out_channels": 8, "groups": 4, "offset_groups": 2}),
        (torch.bfloat16, {"channels": 6, "out_channels": 6, "groups": 6, "stride": (2, 2)}),
    ],
    ids=str,
)
def test_each_team_and_chunk(device, dtype, options):
    check(make(2, 4, 5, **options), device, dtype)


@pytest.mark.parametrize("precise", [(), ("offset",), ("mask",)], ids=str)
def test_coordinates_of_any_types(device, precise):
    arguments = convert(make(1, 3, 4), device, torch.float16, precise)
    assert_accurate(deform_conv2d, reference.deform_conv2d, arguments)


def test_more_bins_than_one_block_scans(device):
    check(make(1, 40, 50, channels=4, out_channels=2, stride=(5, 3)), device, torch.float32)


def on_tokens(input, offset, mask, weight, bias, sizes):
    return deform_conv_levels(input, offset, mask, weight, bias, sizes, (1, 1), (1, 1), (1, 1))


def level_by_level(input, offset, mask, weight, bias, sizes):
    convolve = partial(reference.deform_conv2d, weight=weight, bias=bias, padding=1)
    levels = zip(*(to_levels(tokens, sizes) for tokens in (input, offset, mask)), strict=True)
    return to_tokens([convolve(x, offsets, mask=masks) for x, offsets, masks in levels])


def make_pyramid(batch):
    levels = [make(batch, *shape) for shape in PYRAMID]
    maps = {name: [level[name] for level in levels] for name in ("input", "offset", "mask")}
    return {
        **{name: to_tokens(tensors) for name, tensors in maps.items()},
        "weight": levels[0]["weight"],
        "bias": levels[0]["bias"],
        "sizes": level_sizes(maps["input"]),
    }


@pytest.mark.parametrize(
    ("dtype", "tiles"),
    [
        (torch.float32, cuda.TILES),
        (torch.bfloat16, cuda.TILES[:1]),
        (torch.float16, cuda.TILES[-1:]),
    ],
    ids=["columns", "large", "small"],
)
def test_levels_in_one_launch(device, monkeypatch, dtype, tiles):
    monkeypatch.setattr(cuda, "TILES", tiles)
    check(make_pyramid(2), device, dtype, on_tokens, level_by_level)


@pytest.mark.parametrize(("pixels", "parts"), [(7, 9), (45, 2)], ids=["tokens", "images"])
@pytest.mark.parametrize("groups", [1, 2])
def test_memory_is_bounded_by_working_in_parts(device, monkeypatch, pixels, parts, groups):
    monkeypatch.setattr(_cuda, "WORKSPACE_BYTES", pixels * 9 * 8 * 4)
    with record_launches() as launches:
        made = make(3, 4, 5, channels=8, out_channels=6, groups=groups)
        run(deform_conv2d, convert(made, device))
    assert launches.count("deform_conv_columns") == launches.count("deform_conv_backward") == parts
    check(made, device, torch.float32)


@pytest.mark.parametrize("spread", [0, 1e-3, 100], ids=["whole-pixels", "one-cell", "off-the-map"])
def test_samples_that_pile_up(device, spread):
    made = make(1, 6, 7, channels=8, out_channels=8, kernel=(1, 1), padding=(0, 0))
    positions = torch.stack(torch.meshgrid(torch.arange(6), torch.arange(7), indexing="ij"))
    target = 2.5 - positions if spread else 0
    made["offset"] = target + spread * torch.randn_like(made["offset"])
    check(made, device, torch.float32)


def test_an_infinite_pixel_reaches_only_the_samples_that_touch_it(device):
    arguments = convert(make(1, 5, 6), device, torch.float16, CASE.precise)
    with torch.no_grad():
        arguments["input"][0, :, 0, 0] = arguments["input"][0, :, -1, -1] = torch.inf
        actual, eager = deform_conv2d(**arguments), reference.deform_conv2d(**arguments)
    assert actual.isfinite().any()
    assert torch.equal(actual.isfinite(), eager.isfinite())


@pytest.mark.parametrize("dtype", FEATURE_TYPES, ids=str)
def test_deterministic_mode_is_accurate(device, dtype):
    with deterministic():
        check(make(2, 3, 4, channels=40, offset_groups=2), device, dtype)


@pytest.mark.parametrize("scale", [0, 2.0**-90, 2.0**70])
def test_fixed_point_sums_follow_the_gradient_s_scale(device, scale):
    arguments = convert(make(1, 3, 4, channels=4, out_channels=4), device)
    grad_output = scale * torch.randn(1, 4, 3, 4, device=device)
    with deterministic():
        actual = run(deform_conv2d, arguments, grad_output)
    assert_same(actual, run(reference.deform_conv2d, arguments, grad_output))


def test_an_overflow_of_the_columns_survives_fixed_point(device):
    made = make(1, 3, 4)
    arguments = convert({**made, "weight": made["weight"].abs()}, device, torch.float16)
    with deterministic():
        results = run(deform_conv2d, arguments, torch.full((1, 32, 3, 4), 6e4).half().to(device))
    assert not results["input"].isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the emulator")
class TestOtherCards:
    def test_only_deterministic_mode_ignores_the_order_of_threads(self):
        arguments = convert(make(1, 6, 7, channels=8, out_channels=8))

        def gradient(reverse):
            with use_backend(EmulatedBackend(reverse=reverse)):
                return run(deform_conv2d, arguments)["input"]

        assert not torch.equal(gradient(False), gradient(True))
        with deterministic():
            assert torch.equal(gradient(False), gradient(True))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_sm_75_takes_the_general_path(self, dtype):
        with use_backend(EmulatedBackend(capability=75)):
            check(make(1, 4, 5), "cpu", dtype)


@pytest.mark.parametrize(
    ("pixels", "tile"),
    [(22400, (128, 256)), (16800, (128, 256)), (4200, (64, 256)), (273, (32, 64)), (77, (32, 64))],
)
def test_small_levels_take_small_tiles(pixels, tile):
    assert cuda.choose_tile(2, pixels, outputs=256, multiprocessors=132)[:2] == tile
