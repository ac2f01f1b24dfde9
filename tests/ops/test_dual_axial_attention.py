import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv2d, scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.cases.dual_axial_attention import CASE, make
from tests.ops.compare import FEATURE_TYPES, assert_accurate, assert_same, convert, eager, run
from tests.ops.recorder import record_operators
from unihead_ops import dual_axial_attention, use_backend
from unihead_ops.ops.dual_axial_attention import dual_axial_attention_levels, reference


def oracle(q, k, v, *, scale, stripe, cab_weight, cab_bias):
    """The definition: attention over the whole map, masked down to each token's group."""
    _, height, width, heads, head_size = v.shape
    rows, columns = torch.cartesian_prod(torch.arange(height), torch.arange(width)).unbind(1)
    results = []
    for axis, group in enumerate([columns // stripe, rows // stripe]):
        inputs = (x.flatten(1, 2).transpose(1, 2) for x in (q[:, :, :, axis], k[:, :, :, axis], v))
        mask = group[:, None] == group[None, :]
        result = scaled_dot_product_attention(*inputs, attn_mask=mask, scale=scale)
        result = result.transpose(1, 2).unflatten(1, (height, width))
        if cab_weight is not None:
            bias = None if cab_bias is None else cab_bias[axis]
            image, weight = v.flatten(3).permute(0, 3, 1, 2), cab_weight[axis].unsqueeze(1)
            convolved = conv2d(image, weight, bias, padding=1, groups=heads * head_size)
            result = result + convolved.permute(0, 2, 3, 1).reshape(v.shape)
        results.append(result)
    return torch.stack(results, dim=3)


def assert_matches_oracle(arguments, backend, dtype=torch.float32):
    arguments = convert(arguments, backend.device, dtype, CASE.precise)
    assert_accurate(dual_axial_attention, CASE.reference, arguments, oracle)


def shapes(longest_side):
    return st.fixed_dictionaries(
        {
            "batch": st.integers(1, 2),
            "height": st.integers(1, longest_side),
            "width": st.integers(1, longest_side),
            "heads": st.sampled_from([1, 2, 3, 5]),
            "head_size": st.sampled_from([16, 1, 5, 8, 24, 32, 71]),
            "stripe": st.sampled_from([1, 2, 3, 7, 100]),
            "cab": st.sampled_from(["both", "weight", None]),
            "scale": st.sampled_from([None, 0.1, -0.3]),
        }
    )


def test_random_shapes_match_masked_attention(backend):
    is_slow = backend.name == "emulated"

    @given(shape=shapes(6 if is_slow else 20), dtype=st.sampled_from(FEATURE_TYPES))
    @settings(max_examples=settings().max_examples // (2 if is_slow else 1))
    def check(shape, dtype):
        torch.manual_seed(0)
        assert_matches_oracle(make(**shape), backend, dtype)

    check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("height", "width"), [(3, 45), (45, 3)])
def test_groups_that_span_several_tiles(backend, height, width, dtype):
    """The stripe makes groups of 90 and of 45 tokens along the map, and 6 and 3 across it."""
    if backend.name == "emulated" and (height > width) != (dtype == torch.float32):
        pytest.skip("one orientation for each type is enough for the interpreter")
    assert_matches_oracle(make(1, height, width, heads=2, stripe=2), backend, dtype)


def test_plain_rows_and_columns_of_the_usual_width(backend):
    assert_matches_oracle(make(1, 3, 4, heads=8, stripe=1), backend, torch.float16)


def test_a_long_row(backend):
    length = 150 if backend.name == "emulated" else 1500
    assert_matches_oracle(make(1, 1, length, heads=1, stripe=length), backend, torch.float16)


@pytest.mark.parametrize("head_size", [128, 300])
def test_wide_heads(device_backend, head_size):
    assert_matches_oracle(make(1, 2, 3, heads=1, head_size=head_size), device_backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("offset", [-30.0, 30.0])
def test_scores_far_from_zero(device_backend, dtype, offset):
    """Every score is near ±225, whose exponential float32 cannot hold."""
    arguments = make(1, 5, 7)
    arguments["q"][..., 0], arguments["k"][..., 0] = offset, 30.0
    assert_matches_oracle(arguments, device_backend, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_keys_and_values_with_much_in_common(device_backend, dtype):
    arguments = make(1, 5, 7)
    arguments["k"] += 4
    arguments["v"] += 20
    assert_matches_oracle(arguments, device_backend, dtype)


def test_nan_stays_in_its_own_column_and_row(backend):
    arguments = make(1, 3, 4, heads=2, stripe=1, cab=None)
    arguments["k"][0, 1, 2, :, 0, 5] = torch.nan
    out = dual_axial_attention(**convert(arguments, backend.device))
    expected = torch.zeros(out.shape, dtype=torch.bool)
    expected[0, :, 2, 0, 0] = expected[0, 1, :, 1, 0] = True
    assert torch.equal(out.isnan().cpu(), expected)


def make_levels(batch=2, sizes=(5, 6, 3, 2, 1, 1), heads=2, head_size=8, stripe=2):
    tokens = sum(height * width for height, width in zip(sizes[::2], sizes[1::2], strict=True))
    return {
        "qkv": torch.randn(batch, tokens, 5, heads, head_size),
        "sizes": list(sizes),
        "stripe": stripe,
        "cab_weight": torch.randn(2, heads * head_size, 3, 3),
        "cab_bias": torch.randn(2, heads * head_size),
    }


def level_by_level(qkv, sizes, **options):
    results, start = [], 0
    for height, width in zip(sizes[::2], sizes[1::2], strict=True):
        level = qkv[:, start : start + height * width].unflatten(1, (height, width))
        q, k, v = level[:, :, :, [0, 2]], level[:, :, :, [1, 3]], level[:, :, :, 4]
        results.append(oracle(q, k, v, scale=None, **options).flatten(1, 2))
        start += height * width
    return torch.cat(results, dim=1)


def assert_levels_match_oracle(arguments):
    functions = dual_axial_attention_levels, eager(dual_axial_attention_levels)
    assert_accurate(*functions, arguments, level_by_level)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_levels_in_one_call(backend, dtype):
    assert_levels_match_oracle(convert(make_levels(), backend.device, dtype, CASE.precise))


def test_levels_longer_than_a_run_of_the_cab(device_backend):
    sizes = (11, 12, 3, 3) if device_backend.name == "emulated" else (33, 34, 3, 3)
    arguments = make_levels(batch=1, sizes=sizes, heads=1, stripe=6)
    assert_levels_match_oracle(convert(arguments, device_backend.device, torch.float16))


@pytest.mark.parametrize("levels", [16, 17])
def test_many_levels(levels):
    assert_levels_match_oracle(convert(make_levels(sizes=(2, 3) * levels)))


def test_the_projections_gradient_is_written_in_place():
    arguments = convert(make_levels())
    with record_operators() as calls:
        results = run(dual_axial_attention_levels, arguments)
    _, backward = calls
    assert results["qkv"].data_ptr() == backward.result[0].data_ptr()


def test_the_levels_form_passes_opcheck_and_counts_flops_as_eager():
    arguments = convert(make_levels())
    with record_operators() as calls:
        dual_axial_attention_levels(**arguments)
    torch.library.opcheck(calls[0].operator, calls[0].arguments)

    def flops(form):
        with use_backend(form), FlopCounterMode(display=False) as counter:
            dual_axial_attention_levels(**arguments)
        return counter.get_total_flops()

    assert flops("fused") == flops("eager")


def test_views_of_one_projection(device_backend):
    projection = torch.randn(1, 3, 4, 5, 2, 16, device=device_backend.device)
    views = dict(zip("qkv", reference.split_projection(projection), strict=True))
    copies = {name: view.contiguous().requires_grad_() for name, view in views.items()}
    views = {name: view.detach().requires_grad_() for name, view in views.items()}
    assert_same(run(dual_axial_attention, views), run(dual_axial_attention, copies), tolerance=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stripe": 0}, ValueError, "stripe is 0; expected at least 1"),
        ({"stripe": 1.5}, TypeError, "stripe is a float; expected an integer"),
        ({"scale": torch.ones(())}, TypeError, "scale is a Tensor; expected a number"),
        ({"cab_weight": None}, ValueError, "cab_weight is None; expected a tensor, since cab_bias"),
        ({"cab_weight": torch.ones(2, 64, 5, 5)}, ValueError, r"expected \(2, 64, 3, 3\)"),
        ({"q": torch.ones(2, 5, 7, 3, 4, 16)}, ValueError, r"q has shape .* width, 2, heads"),
        ({"v": torch.ones(2, 5, 7, 4, 8)}, ValueError, r"v has shape .* \(2, 5, 7, 4, 16\)"),
        ({"v": None}, TypeError, "v is a NoneType; expected a tensor"),
        ({"k": torch.ones(2, 5, 7, 2, 4, 16).half()}, TypeError, "k has type torch.float16"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        dual_axial_attention(**{**make(2, 5, 7), **change})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([5, 6], r"qkv has shape \(2, 37, 5, 2, 8\); expected \(batch, 30, "),
        ([-37, -1], r"sizes is \[-37, -1\]; expected"),
        ([37, 1, 2], r"sizes is \[37, 1, 2\]; expected"),
    ],
)
def test_sizes_must_describe_the_tokens(sizes, message):
    with pytest.raises(ValueError, match=message):
        dual_axial_attention_levels(**{**make_levels(), "sizes": sizes})
