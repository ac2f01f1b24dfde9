"""The 256-channel tower, forward and backward. Its kernels take other tiles than a narrow one's."""

from collections import defaultdict

import pytest
import torch

from tests.nn.towers import assert_close, eager_step, lively, operators_run, step
from unihead_ops.nn import UniHead

WIDTH = 256
LARGE = [(50, 84), (25, 42), (13, 21), (7, 11)]  # Here the channel attention folds.
SMALL = [(13, 21), (7, 11), (4, 6)]

# The CPU shows that the bounds can be met, but takes minutes over the float64 oracle.
pytestmark = [
    pytest.mark.parametrize(
        "backend", [pytest.param("cpu", marks=pytest.mark.slow), "cuda"], indirect=True
    ),
    pytest.mark.parametrize("shapes", [SMALL, LARGE], ids=["small", "folding"]),
]


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def draw(shapes, **options):
    model = lively(UniHead(WIDTH, **options))
    for stem in model.stems:
        # Samples stay near half pixels. At a whole one, rounding would decide the derivative.
        stem.conv_offset.weight.data.mul_(0.05)
        stem.conv_offset.bias.data.copy_(torch.randint(-2, 2, stem.conv_offset.bias.shape) + 0.5)
    return model, [torch.randn(2, WIDTH, *shape) for shape in shapes]


def test_float32_matches_float64(backend, shapes):
    model, levels = draw(shapes)
    exact = eager_step(model, levels, backend.device, torch.float64)
    assert_close(step(model, levels, backend.device), exact, 1e-4)

    on_device = model.to(backend.device), [level.to(backend.device) for level in levels]
    assert ("level_outer" in operators_run(*on_device)) == (shapes is LARGE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_accurate_as_eager(backend, shapes, dtype):
    # A temperature has two values, whose error one draw says little about.
    ours, eager, size = (defaultdict(float) for _ in range(3))
    for _ in range(4):
        arguments = *draw(shapes), backend.device
        exact = eager_step(*arguments, torch.float64)
        for squares, run in ((ours, step), (eager, eager_step)):
            for name, result in run(*arguments, autocast=dtype).items():
                squares[name] += (result - exact[name]).double().square().sum().item()
        for name, result in exact.items():
            size[name] += result.double().square().sum().item()
    roundings = 4 * torch.finfo(dtype).eps
    for name in size:
        assert ours[name] ** 0.5 <= max(2 * eager[name] ** 0.5, roundings * size[name] ** 0.5), name


def test_results_repeat_bit_for_bit(backend, shapes):
    """A race shows as a result that moves. The stem is left out, since its sums have no order."""
    arguments = *draw(shapes, num_stems=0), backend.device
    first = step(*arguments, autocast=torch.bfloat16)
    for _ in range(5):
        assert_close(step(*arguments, autocast=torch.bfloat16), first, 0)
