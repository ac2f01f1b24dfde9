"""Every variant and path of the CUDA deformable attention, against the float64 reference."""

import math

import pytest
import torch

from tests.emulator import EmulatedBackend
from tests.emulator.launches import launch_with_table, record_launches
from tests.ops.cases.deform_attn import CASE, make
from tests.ops.cases.deform_conv import between_pixels
from tests.ops.compare import FEATURE_TYPES, assert_same, convert, run
from tests.ops.test_survival_autograd import deterministic
from unihead_ops import ms_deform_attn, reference, use_backend
from unihead_ops._backends import backend_for
from unihead_ops._backends import cuda as _cuda
from unihead_ops.ops.deform_attn import cuda
from unihead_ops.ops.deform_attn.op import deform_attn_samples
from unihead_ops.ops.deform_attn.table import LevelTable


@pytest.fixture(params=["direct", "sorted"])
def either_scatter(request, monkeypatch):
    monkeypatch.setattr(cuda, "SORT_DENSITY", 0 if request.param == "sorted" else math.inf)


def check(made, device, dtype, function=ms_deform_attn, precise=CASE.precise):
    """Every element is within a rounding of the largest."""
    arguments = convert(made, device, dtype, precise)
    with use_backend("eager"):
        exact = run(function, convert(arguments, "cpu", torch.float64))
    assert_same(run(function, arguments), exact, max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize("block", cuda.BLOCKS, ids=lambda block: str(block.threads))
def test_each_block_on_an_encoder_with_ragged_patches(device, monkeypatch, block):
    monkeypatch.setattr(cuda, "BLOCKS", (block,))
    check(make(2, 9, 11, queries=9 * 11 + 5 * 6), device, torch.bfloat16)


@pytest.mark.usefixtures("either_scatter")
@pytest.mark.parametrize(
    ("dtype", "heads", "head_size"),
    [
        (torch.float16, 8, 8),  # Eight heads share a cache line.
        (torch.float16, 3, 24),  # Heads straddle the 16-channel groups of the sums.
        (torch.bfloat16, 2, 64),
        (torch.bfloat16, 1, 264),  # Two passes, the second ragged.
        (torch.float32, 2, 32),
        (torch.float32, 3, 4),
        (torch.float32, 2, 1),  # A channel a lane, from here on.
        (torch.float16, 3, 5),
        (torch.bfloat16, 1, 35),
    ],
    ids=str,
)
def test_each_team_and_chunk(device, dtype, heads, head_size):
    made = make(2, 4, 5, levels=3, heads=heads, head_size=head_size, points=3, queries=11)
    check(made, device, dtype)


@pytest.mark.usefixtures("either_scatter")
@pytest.mark.parametrize("anchor", ["point", "box"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_and_placement_in_the_kernel(device, anchor, dtype):
    shapes, points = [(8, 4), (2, 4), (1, 1)], [4, 2, 1]
    sizes = torch.tensor(shapes).flip(1)
    # Centres on whole pixels, and boxes that scale by one, keep the samples between pixels.
    centres = ((torch.rand(2, 9, 3, 2) * sizes).floor() + 0.5) / sizes
    sides = (2 * torch.tensor(points)[:, None] / sizes).expand_as(centres)
    anchors = centres if anchor == "point" else torch.cat([centres, sides], -1)
    made = {
        "value": torch.randn(2, 41, 2, 16),
        "locations": between_pixels(torch.randn(2, 9, 2, 7, 2)),
        "weights": 200 + 3 * torch.randn(2, 9, 2, 7),  # Too large for a softmax with no shift.
    }

    def attend(value, locations, weights):
        return deform_attn_samples(
            value, shapes, locations, weights, points, anchors.to(value.device)
        )

    check(made, device, dtype, attend, precise=())


def test_more_samples_than_the_level_table_lists(device):
    check(make(1, 4, 5, levels=3, head_size=8, points=37, queries=3), device, torch.float32)


@pytest.mark.usefixtures("either_scatter")
@pytest.mark.parametrize("precise", [(), ("sampling_locations",), ("attention_weights",)], ids=str)
def test_coordinates_of_any_types(device, precise):
    check(make(1, 4, 4, head_size=8), device, torch.float16, precise=precise)


def test_the_sort_works_in_parts(device, monkeypatch):
    made = make(3, 4, 5, head_size=8)
    monkeypatch.setattr(_cuda, "WORKSPACE_BYTES", 2 * _cuda.sort_bytes(2, 26, 20 * 8, 16))
    with record_launches() as launches:
        check(made, device, torch.float32)
    assert launches.count("deform_attn_backward") == 2


@pytest.mark.usefixtures("either_scatter")
@pytest.mark.parametrize("location", [0.45, 7.0], ids=["one-cell", "off-the-map"])
def test_samples_that_pile_up(device, location):
    made = make(1, 6, 8, head_size=8)
    made["sampling_locations"].fill_(location)
    check(made, device, torch.float32)


@pytest.mark.parametrize("dtype", FEATURE_TYPES, ids=str)
def test_deterministic_mode_is_accurate(device, dtype):
    with deterministic():
        check(make(2, 4, 5, heads=3, head_size=12, queries=3), device, dtype)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the emulator")
def test_only_deterministic_mode_ignores_the_order_of_threads():
    arguments = convert(make(1, 6, 7, head_size=8))

    def gradient(reverse):
        with use_backend(EmulatedBackend(reverse=reverse)):
            return run(ms_deform_attn, arguments)["value"]

    assert not torch.equal(gradient(False), gradient(True))
    with deterministic():
        assert torch.equal(gradient(False), gradient(True))


def with_table_on_the_device(arguments, shapes, starts):
    """Calls the launch code itself, since the operator would check a table that is on the host."""
    value = arguments["value"].detach()
    table = LevelTable([], torch.tensor(shapes, device=value.device), starts, [4, 4])
    inputs = (
        value,
        arguments["sampling_locations"].detach().flatten(3, 4),
        arguments["attention_weights"].detach().flatten(3),
        None,
    )
    output, gradients = launch_with_table(backend_for(value), table, *inputs)
    names = "value", "sampling_locations", "attention_weights"
    shaped = {n: g.view_as(arguments[n]) for n, g in zip(names, gradients, strict=True)}
    return {"output": output, **shaped}


@pytest.mark.usefixtures("either_scatter")
@pytest.mark.parametrize(
    ("second_shape", "second_start", "is_valid"),
    [
        ((2, 3), None, True),
        ((2, 3), 20, True),
        ((2, 3), 21, False),
        ((2, 3), -1, False),
        ((3, 3), None, False),
        ((-2, -3), None, False),
        ((2**40, 2**40), 20, False),
    ],
    ids=str,
)
def test_a_level_that_does_not_fit_samples_zero(device, second_shape, second_start, is_valid):
    arguments = convert(make(2, 4, 5, head_size=8, queries=26), device)
    starts = None if second_start is None else torch.tensor([0, second_start], device=device)
    actual = with_table_on_the_device(arguments, [(4, 5), second_shape], starts)

    def expected(attention_weights, **others):
        kept = attention_weights * torch.tensor([1.0, is_valid], device=device)[:, None]
        return reference.ms_deform_attn(attention_weights=kept, **others)

    assert_same(actual, run(expected, arguments, torch.ones_like(actual["output"])))


def test_a_decoder_takes_smaller_blocks_than_an_encoder():
    assert cuda.choose_block(2 * 22323 * 8, 64, multiprocessors=132) == cuda.BLOCKS[0]
    assert cuda.choose_block(2 * 300 * 8, 64, multiprocessors=132) == cuda.BLOCKS[-1]
