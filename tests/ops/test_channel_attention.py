import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from tests.ops.cases.channel_attention import CASE, make
from tests.ops.compare import FEATURE_TYPES, assert_accurate, assert_same, convert, eager, run
from unihead_ops import channel_attention
from unihead_ops._backends import backend_for
from unihead_ops.ops.channel_attention import channel_attention_levels, cpu


def oracle(q, k, v, temperature, normalize):
    """Ordinary attention, with the channels as its tokens."""
    q, k, v = (x.permute(0, 2, 3, 1) for x in (q, k, v))
    if normalize:
        q, k = (x / x.norm(dim=-1, keepdim=True).clamp(min=1e-12) for x in (q, k))
    out = scaled_dot_product_attention(q * temperature[:, None, None], k, v, scale=1.0)
    return out.permute(0, 3, 1, 2)


def assert_matches_oracle(arguments, backend, dtype=torch.float32):
    arguments = convert(arguments, backend.device, dtype, CASE.precise)
    assert_accurate(channel_attention, CASE.reference, arguments, oracle)


def test_random_shapes_match_attention_over_channels(backend):
    is_slow = backend.name == "emulated"
    shapes = st.fixed_dictionaries(
        {
            "batch": st.integers(1, 2),
            "height": st.integers(3, 12 if is_slow else 50),
            "width": st.integers(1, 12 if is_slow else 50),
            "heads": st.integers(1, 3),
            "head_size": st.sampled_from([16, 3, 8, 21, 40] + ([] if is_slow else [64, 128, 131])),
            "normalize": st.booleans(),
        }
    )

    @given(shape=shapes, dtype=st.sampled_from(FEATURE_TYPES))
    @settings(max_examples=settings().max_examples // (2 if is_slow else 1))
    def check(shape, dtype):
        torch.manual_seed(0)

        def draw():
            return convert(make(**shape), backend.device, dtype, CASE.precise)

        assert_accurate(channel_attention, CASE.reference, draw(), oracle, redraw=draw)

    check()


@pytest.mark.parametrize(
    ("head_size", "dtype"),
    [(128, torch.bfloat16), (136, torch.float16), (72, torch.float32), (1, torch.float32)],
    ids=str,
)
def test_head_sizes_around_the_tiles(backend, head_size, dtype):
    assert_matches_oracle(make(1, 10, 15, heads=1, head_size=head_size), backend, dtype)


def test_a_level_of_many_chunks(backend):
    assert_matches_oracle(make(1, 50, 50, heads=1), backend, torch.bfloat16)


@pytest.mark.parametrize("normalize", [True, False])
def test_float16_sums_do_not_overflow(device_backend, normalize):
    """qᵀk, the squared norms and the weights' gradient are all far past 65,504."""
    tokens, size = (700, 40.0) if device_backend.name == "emulated" else (70_000, 4.0)
    arguments = make(1, 1, tokens, heads=1, normalize=normalize)
    common = torch.randn(1, tokens, 1, 16)
    for name in "qkv":
        arguments[name] = (arguments[name] + common) * size
    if not normalize:
        arguments["temperature"] = torch.tensor([1 / (tokens * size**2)])
    arguments = convert(arguments, device_backend.device, torch.float16, CASE.precise)
    grad_output = (common * size).half()
    actual = run(channel_attention, arguments, grad_output.to(device_backend.device))
    exact = run(oracle, convert(arguments, dtype=torch.float64), grad_output.double())
    assert_same(actual, exact, 4 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_below_the_norms_floor(backend, dtype):
    arguments = make(1, 4, 5)
    arguments["q"][..., 1] = arguments["k"][..., 2] = 0
    arguments["q"][..., 3] *= 1e-13
    arguments["k"][..., 4] *= 1e-13
    arguments = convert(arguments, backend.device, dtype, CASE.precise)
    actual = run(channel_attention, arguments)
    exact = run(oracle, convert(arguments, dtype=torch.float64))
    for name in "qk":  # Those channels' gradients are 10¹² times the others'.
        scale = exact[name].abs().amax(1, keepdim=True)
        actual[name], exact[name] = actual[name].cpu() / scale, exact[name] / scale
    assert_same(actual, exact, max(1e-5, 4 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("function", [channel_attention, CASE.reference], ids=["fused", "eager"])
def test_a_zero_channel_in_float16_spoils_no_other(device_backend, function):
    arguments = make(1, 4, 5)
    arguments["k"][..., 0] = 0
    arguments = convert(arguments, device_backend.device, torch.float16, CASE.precise)
    actual, exact = run(function, arguments), run(oracle, convert(arguments, dtype=torch.float64))
    for results in actual, exact:
        results["k"] = results["k"][..., 1:]  # Its own gradient is too large for float16.
    assert_same(actual, exact, 4 * torch.finfo(torch.float16).eps)


def test_no_tokens(device_backend):
    results = run(channel_attention, convert(make(2, 0, 1), device_backend.device))
    assert results["output"].shape == (2, 0, 2, 16)
    assert results["temperature"].tolist() == [0, 0]


def level_by_level(q, k, v, temperature, sizes, normalize):
    counts = [height * width for height, width in zip(sizes[::2], sizes[1::2], strict=True)]
    levels = zip(*(x.split(counts, dim=1) for x in (q, k, v)), strict=True)
    return torch.cat([oracle(*level, temperature, normalize) for level in levels], dim=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_all_levels_in_one_call(backend, dtype):
    sizes = [3, 4, 17, 17, 1, 1, 2, 5]
    arguments = convert({**make(2, 1, 312), "sizes": sizes}, backend.device, dtype, CASE.precise)
    functions = channel_attention_levels, eager(channel_attention_levels)
    assert_accurate(*functions, arguments, level_by_level)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_two_products_take_rectangular_matrices(backend, dtype):
    if not backend.is_gpu and dtype != torch.float32:
        pytest.skip("the CPU kernels take no half precision")
    sizes, counts = [20, 15, 2, 3], [300, 6]
    a, b = (torch.randn(1, 306, 2, n, dtype=dtype, device=backend.device) for n in (72, 20))
    if backend.is_gpu:
        from unihead_ops.ops.channel_attention import triton as gpu

        grams = gpu.level_grams(a, b, sizes)
        # Scaled so that float16 holds the tokens and the result, but not the matrices.
        applied = gpu.apply_matrices(b * 2**12, grams * 2.0**-30, sizes).double() * 2**18
    else:
        grams = cpu.level_grams(backend_for(a), a, b, sizes)
        applied = cpu.apply_matrices(backend_for(a), b, grams, sizes)
    levels = list(zip(a.double().split(counts, 1), b.double().split(counts, 1), strict=True))
    exact = [torch.einsum("bnhi,bnhj->bhij", *level) for level in levels]
    exact_applied = [
        torch.einsum("bhij,bnhj->bnhi", gram, x) for gram, (_, x) in zip(exact, levels, strict=True)
    ]
    assert_same({"grams": grams}, {"grams": torch.stack(exact, dim=1)})
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    assert_same({"applied": applied}, {"applied": torch.cat(exact_applied, dim=1)}, tolerance)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"temperature": torch.ones(3)},
            ValueError,
            r"temperature has shape \(3,\); expected \(2\)",
        ),
        ({"temperature": 1.0}, TypeError, "temperature is a float; expected a tensor"),
        ({"temperature": None}, TypeError, "temperature is a NoneType; expected a tensor"),
        ({"k": torch.ones(2, 34, 2, 16)}, ValueError, r"k has shape .* \(2, 35, 2, 16\)"),
        ({"v": torch.ones(2, 35, 2, 16).half()}, TypeError, "v has type torch.float16"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        channel_attention(**{**make(2, 5, 7), **change})
