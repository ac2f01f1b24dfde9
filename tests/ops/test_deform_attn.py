import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import grid_sample

from tests.ops.cases.deform_attn import CASE, make
from tests.ops.compare import FEATURE_TYPES, assert_accurate, assert_same, convert, run
from unihead_ops import ms_deform_attn, reference, use_backend
from unihead_ops.ops.deform_attn import deform_attn_samples

SHAPES = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 3),
        "height": st.integers(1, 9),
        "width": st.integers(1, 9),
        "levels": st.integers(1, 5),
        "heads": st.integers(1, 3),
        "head_size": st.sampled_from([1, 5, 8, 16, 24, 32, 71, 128]),
        "points": st.integers(1, 5),
        "queries": st.integers(1, 40),
    }
)


def sample_by_sample(value, spatial_shapes, locations, weights, points):
    """The definition, with one `grid_sample` for each head and sample."""
    levels = value.split([h * w for h, w in spatial_shapes], dim=1)
    level_of = [level for level, count in enumerate(points) for _ in range(count)]
    heads = []
    for head in range(value.shape[2]):
        total = 0
        for sample, level in enumerate(level_of):
            image = levels[level][:, :, head].mT.unflatten(2, spatial_shapes[level])
            grid = 2 * locations[:, :, head, sample, None] - 1
            values = grid_sample(image, grid, align_corners=False)[..., 0].mT
            total = total + weights[:, :, head, sample, None] * values
        heads.append(total)
    return torch.cat(heads, dim=2)


def oracle(value, spatial_shapes, level_start_index, sampling_locations, attention_weights):
    points = [attention_weights.shape[4]] * len(spatial_shapes)
    samples = sampling_locations.flatten(3, 4), attention_weights.flatten(3)
    return sample_by_sample(value, spatial_shapes, *samples, points)


@given(shape=SHAPES, dtype=st.sampled_from(FEATURE_TYPES))
def test_random_shapes_match_grid_sample(backend, shape, dtype):
    torch.manual_seed(0)
    arguments = convert(make(**shape), backend.device, dtype, CASE.precise)
    assert_accurate(ms_deform_attn, reference.ms_deform_attn, arguments, oracle)


@pytest.mark.parametrize("function", [ms_deform_attn, reference.ms_deform_attn])
@pytest.mark.parametrize("shape", [{"levels": 18, "points": 1}, {"levels": 1, "points": 150}])
def test_many_levels_or_points(device_backend, function, shape):
    arguments = make(1, 4, 5, head_size=8, queries=3, **shape)
    expected = run(oracle, convert(arguments, dtype=torch.float64))
    assert_same(run(function, convert(arguments, device_backend.device)), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("with_starts", [False, True])
def test_the_level_table_may_be_tensors(device_backend, dtype, with_starts):
    arguments = CASE.arguments(device_backend.device)
    expected = run(ms_deform_attn, arguments)
    for device in {torch.device("cpu"), device_backend.device}:
        table = {
            "spatial_shapes": torch.tensor(arguments["spatial_shapes"], dtype=dtype, device=device),
            "level_start_index": torch.tensor([0, 35], device=device) if with_starts else None,
            "im2col_step": 3,
        }
        assert_same(run(ms_deform_attn, {**arguments, **table}), expected)


@pytest.mark.parametrize("form", ["fused", "eager"])
@pytest.mark.parametrize("coordinates", [2, 4])
@pytest.mark.parametrize("learns_reference", [False, True])
def test_offsets_and_logits_around_a_reference(backend, form, coordinates, learns_reference):
    shapes, points = [(6, 8), (3, 4), (2, 2)], [3, 6, 2]
    counts = torch.tensor(points)
    arguments = {
        "value": torch.randn(2, 64, 2, 32),
        "locations": 2 * torch.randn(2, 13, 2, 11, 2),
        "weights": 3 * torch.randn(2, 13, 2, 11),
        "reference": torch.rand(2, 13, 3, coordinates),
    }

    def by_definition(value, locations, weights, reference):
        around = reference.repeat_interleave(counts, dim=2)[:, :, None]
        if coordinates == 2:
            shift = locations / torch.tensor(shapes).flip(1).repeat_interleave(counts, dim=0)
        else:
            shift = locations / counts.repeat_interleave(counts)[:, None] * around[..., 2:] / 2
        return sample_by_sample(value, shapes, around[..., :2] + shift, weights.softmax(-1), points)

    def ours(value, locations, weights, reference):
        return deform_attn_samples(value, shapes, locations, weights, points, reference)

    def results(function, device, dtype):
        leaves = convert(arguments, device, dtype)
        leaves["reference"].requires_grad_(learns_reference)
        return run(function, leaves)

    with use_backend(form):
        actual = results(ours, backend.device, torch.float32)
    assert_same(actual, results(by_definition, "cpu", torch.float64))


@pytest.mark.parametrize("form", ["fused", "eager"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"spatial_shapes": [(5, 7), (3, 3)]}, ValueError, "44 pixels; expected 47"),
        ({"spatial_shapes": torch.tensor([[5, 7], [9, 9]])}, ValueError, "116 pixels; expected 47"),
        ({"spatial_shapes": [(-5, -7), (3, 4)]}, ValueError, "spatial_shapes is -5×-7"),
        ({"spatial_shapes": [(47, 1)]}, ValueError, "has 1 levels; expected 2"),
        ({"spatial_shapes": torch.ones(2, 2)}, TypeError, "spatial_shapes has type torch.float32"),
        ({"spatial_shapes": [5, 7]}, TypeError, r"spatial_shapes is \[5, 7\]"),
        (
            {"level_start_index": torch.tensor([0, 99])},
            ValueError,
            r"\[0, 99\]; expected \[0, 35\]",
        ),
        ({"attention_weights": torch.ones(2, 35, 2, 2, 3)}, ValueError, r"\(2, 35, 2, 2, 4\)"),
        ({"sampling_locations": torch.ones(2, 35, 3, 2, 4, 2)}, ValueError, "sampling_locations"),
    ],
)
def test_bad_arguments_are_named(form, change, error, message):
    with use_backend(form), pytest.raises(error, match=message):
        ms_deform_attn(**{**make(2, 5, 7), **change})
