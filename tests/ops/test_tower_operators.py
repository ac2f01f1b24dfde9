"""The tower's internal operators against their references, and against numerical gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.compare import (
    FEATURE_TYPES,
    assert_accurate,
    assert_same,
    convert,
    eager,
    is_float,
    run,
    using_threads,
)
from tests.ops.recorder import record_operators
from unihead_ops._backends.libraries import INSTRUCTION_SETS
from unihead_ops._core.levels import level_tokens, to_levels
from unihead_ops.ops.tower.depthwise import depthwise
from unihead_ops.ops.tower.feed_forward import feed_forward
from unihead_ops.ops.tower.layer_norm import add_layer_norm
from unihead_ops.ops.tower.level_matmul import level_gram, level_linear
from unihead_ops.ops.tower.linear import linear, matmul

SIZES = [4, 5, 1, 3, 1, 1]
# Parameters and statistics stay in float32 beside half-precision tokens.
PRECISE = ("bias", "weight", "moments", "scale", "shift", "expand_bias", "matrices")


def joined(function):
    """`function` with its differentiable results in one tensor, of the first one's type."""

    def call(**arguments):
        results = function(**arguments)
        if isinstance(results, torch.Tensor):
            return results
        return torch.cat([result.flatten().to(results[0].dtype) for result in results[:2]])

    return call


def tokens(channels, batch=2, sizes=SIZES):
    return torch.randn(batch, sum(level_tokens(sizes)), channels)


def norm_case(channels, branch=True):
    arguments = {"input": tokens(channels) + 3, "branch": tokens(channels) if branch else None}
    return partial(add_layer_norm, eps=1e-5, centre=0.25 * branch), arguments


def feed_forward_case(channels, streams=2, rows=35):
    hidden = 2 * channels + 1
    return partial(feed_forward, eps=1e-5), {
        "input": torch.randn(2, rows, streams, channels) + 3,
        "branch": torch.randn(2, rows, streams, channels),
        "expand": 2 * torch.randn(streams, hidden, channels) / channels**0.5,
        "expand_bias": torch.randn(streams, hidden),
        "reduce": torch.randn(streams, channels, hidden),
        "reduce_bias": torch.randn(streams, channels),
    }


def depthwise_case(channels, size=3, *, normed=True, gelu=True, train=True, batch=2, sizes=SIZES):
    arguments = {
        "input": tokens(channels, batch, sizes),
        "weight": torch.randn(channels, 1, size, size) / size,
        "bias": torch.randn(channels) / 2 + 0.5,
    }
    if normed:
        arguments["moments"] = torch.rand(2, len(sizes) // 2, channels) + 0.5
        arguments |= {"scale": torch.randn(channels), "shift": torch.randn(channels)}
    running = torch.rand(2, channels) + 0.5

    def link(input, **rest):
        wide = running.to(rest["bias"]) if gelu and train else None
        # With a small eps, the level of two values would turn one rounding into the whole error.
        return depthwise(input, sizes=sizes, gelu=gelu, running=wide, eps=0.1, **rest)

    return link, arguments


def copies_case(channels):
    function, arguments = depthwise_case(2 * channels)
    return function, arguments | {"input": tokens(channels)}


def gram_case(channels, sizes=SIZES):
    def gram(tokens):
        return level_gram(tokens, sizes).to(tokens.dtype)

    return gram, {"tokens": tokens(channels, sizes=sizes)}


def level_linear_case(channels, sizes=SIZES):
    matrices = torch.randn(2, len(sizes) // 2, channels + 3, channels)
    arguments = {"tokens": tokens(channels, sizes=sizes), "matrices": matrices}
    return partial(level_linear, sizes=sizes), arguments


def linear_case(channels, rows=35):
    weight, bias = torch.randn(channels + 3, channels), torch.randn(channels + 3)
    return linear, {"input": torch.randn(2, rows, channels), "weight": weight, "bias": bias}


CASES = {
    "norm": norm_case,
    "norm-alone": partial(norm_case, branch=False),
    "feed-forward": feed_forward_case,
    "feed-forward-few": partial(feed_forward_case, rows=5),
    "depthwise-train": depthwise_case,
    "depthwise-eval": partial(depthwise_case, train=False),
    "depthwise-1x1": partial(depthwise_case, size=1),
    "depthwise-plain": partial(depthwise_case, normed=False, gelu=False),
    "depthwise-copies": copies_case,
    "gram": gram_case,
    "level-linear": level_linear_case,
}


def check(case, backend, dtype=torch.float32):
    function, arguments = case
    function = joined(function)
    assert_accurate(function, eager(function), convert(arguments, backend.device, dtype, PRECISE))


@pytest.mark.parametrize("name", CASES)
def test_matches_reference(backend, name):
    check(CASES[name](channels=70), backend)


@pytest.mark.parametrize("dtype", FEATURE_TYPES[1:], ids=str)
@pytest.mark.parametrize(
    "name", ["norm", "feed-forward", "depthwise-train", "gram", "level-linear"]
)
def test_half_precision(backend, name, dtype):
    check(CASES[name](channels=35), backend, dtype)


@pytest.mark.parametrize(
    "options", [{"batch": 1}, {"batch": 1, "sizes": [9, 31, 2, 1]}], ids=["lone value", "two parts"]
)
def test_depthwise_statistics_are_batch_norm_level_by_level(device_backend, options):
    case = depthwise_case(channels=5, **options)
    check(case, device_backend)

    sizes, arguments = options.get("sizes", SIZES), convert(case[1], device_backend.device)
    expected = torch.rand(2, 5, device=device_backend.device) + 0.5
    output, moments, running = depthwise(**arguments, sizes=sizes, gelu=True, running=expected)
    for index, level in enumerate(to_levels(output.detach(), sizes)):
        normal = F.batch_norm(level, *expected, training=level.numel() > 5)
        mean, inverse_deviation = moments[:, index, :, None, None]
        torch.testing.assert_close((level - mean) * inverse_deviation, normal, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(running, expected)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=4),
    batch=st.integers(1, 3),
    channels=st.integers(1, 40),
    size=st.sampled_from([1, 3]),
    flags=st.fixed_dictionaries(dict.fromkeys(("normed", "gelu", "train"), st.booleans())),
)
@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
def test_depthwise_on_random_shapes(backend, shapes, batch, channels, size, flags):
    torch.manual_seed(0)
    sizes = [side for shape in shapes for side in shape]
    function, arguments = depthwise_case(channels, size, batch=batch, sizes=sizes, **flags)
    actual = run(joined(function), convert(arguments))
    assert_same(actual, run(eager(joined(function)), convert(arguments, dtype=torch.float64)), 1e-4)


def test_depthwise_passes_over_an_empty_level():
    x, weight, bias = torch.randn(1, 4, 5), torch.randn(5, 1, 3, 3), torch.randn(5)
    assert torch.equal(*(depthwise(x, weight, bias, s)[0] for s in ([2, 2, 3, 0], [2, 2])))


def test_variance_survives_a_large_mean(device_backend):
    ones = torch.ones(4, device=device_backend.device)
    x = (1000 + 0.01 * tokens(4, sizes=[6, 7])).to(ones)
    running = torch.stack([ones, ones])
    output, moments, _ = depthwise(
        x, ones.view(4, 1, 1, 1), 0 * ones, [6, 7], gelu=True, running=running, eps=0.0
    )
    deviation = output.double().std((0, 1), correction=0)
    torch.testing.assert_close(moments[1, 0].double(), 1 / deviation, rtol=1e-5, atol=0)


def test_gelu_is_exact_over_its_range(backend):
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e30, 1e30, torch.nan])])
    ones = torch.ones(len(x), device=backend.device)
    link = partial(depthwise, weight=ones.view(-1, 1, 1, 1), bias=0 * ones, sizes=[1, 1], gelu=True)
    arguments = {"input": x[None, None]}
    actual = run(joined(link), convert(arguments, backend.device), ones)
    expected = run(F.gelu, convert(arguments, dtype=torch.float64), ones.cpu().double()[None, None])
    for name, exact in expected.items():
        result = actual[name].cpu().double().flatten()
        torch.testing.assert_close(result, exact.flatten(), atol=5e-7, rtol=3e-7, equal_nan=True)


def test_float16_tokens_take_a_tiny_matrix(device_backend):
    x = (1000 * tokens(16)).to(device_backend.device, torch.float16)
    matrices = 1e-8 * torch.randn(2, 3, 16, 16, device=device_backend.device)
    expected = eager(level_linear)(tokens=x.float(), matrices=matrices, sizes=SIZES)
    assert (level_linear(x, matrices, SIZES) - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    "case",
    [
        partial(linear_case, rows=165),
        partial(feed_forward_case, rows=165),
        partial(gram_case, sizes=[15, 22]),
        partial(level_linear_case, sizes=[15, 22]),
    ],
    ids=["linear", "feed-forward", "gram", "level-linear"],
)
@pytest.mark.parametrize("backend", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize(("channels", "threads"), [(20, 1), (263, 3), (600, 2)])
def test_cpu_blocks(backend, monkeypatch, case, channels, threads):
    """Several blocks of tokens and of channels, with ragged tiles, and parts for each thread."""
    monkeypatch.setattr(matmul, "CHUNK_ROWS", 150)
    with using_threads(threads):
        check(case(channels=channels), backend)


def test_copies_are_the_repeated_input():
    function, arguments = copies_case(channels=5)
    repeated = arguments | {"input": torch.cat([arguments["input"]] * 2, dim=2)}
    assert torch.equal(function(**arguments)[0], function(**repeated)[0])


@pytest.mark.parametrize("name", CASES)
def test_gradcheck(name):
    function, arguments = CASES[name](channels=3)
    arguments = convert(arguments, dtype=torch.float64)
    leaves = {key: value for key, value in arguments.items() if is_float(value)}

    def call(*values):
        return joined(function)(**arguments | dict(zip(leaves, values, strict=True)))

    assert torch.autograd.gradcheck(call, tuple(leaves.values()), fast_mode=True)


@pytest.mark.parametrize("case", [*CASES.values(), linear_case], ids=[*CASES, "linear"])
def test_registration(case):
    function, arguments = case(channels=4)
    with record_operators() as calls:
        run(joined(function), convert(arguments))
    assert len(calls) >= 2
    for call in calls:
        checks = ("test_schema", "test_faketensor")
        torch.library.opcheck(call.operator, call.arguments, call.keywords, test_utils=checks)


@pytest.mark.parametrize("case", [feed_forward_case, level_linear_case, linear_case])
def test_flops_are_those_of_the_eager_form(case):
    function, arguments = case(channels=4)
    totals = []
    for form in (function, eager(function)):
        with FlopCounterMode(display=False) as counter:
            form(**convert(arguments)).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@pytest.mark.parametrize("case", [feed_forward_case, depthwise_case, linear_case])
def test_any_one_gradient_alone(case):
    function, arguments = case(channels=4)
    every = run(joined(function), convert(arguments))
    for name in arguments:
        alone = run(joined(function), arguments | convert({name: arguments[name]}))
        assert torch.equal(alone[name], every[name]), name


@pytest.mark.parametrize("case", [norm_case, feed_forward_case, depthwise_case, linear_case])
def test_double_backward_is_refused(case):
    function, arguments = case(channels=4)
    arguments = convert(arguments)
    loss = joined(function)(**arguments).square().sum()
    (gradient,) = torch.autograd.grad(loss, arguments["input"], create_graph=True)
    with pytest.raises(NotImplementedError, match="Double backward"):
        gradient.sum().backward()
