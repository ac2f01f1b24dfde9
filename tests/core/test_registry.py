"""What every operator gets from its definition. Each test walks the registry."""

from functools import partial
from itertools import chain

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.recorder import record_operators
from unihead_ops._backends import selection
from unihead_ops._core.examples import Draw, both_passes, relative_error, tolerance, widened
from unihead_ops._core.operator import REGISTRY

SIZES = [5, 6, 4, 4]


@pytest.fixture(
    params=[(x, example) for x in REGISTRY.values() for example in x.examples],
    ids=lambda pair: pair[0].name,
)
def case(request, device_backend):
    operator, example = request.param
    if not operator.fuses(torch.empty(0, device=device_backend.device)):
        pytest.skip("it has no kernels for this device")
    return operator, lambda **options: example(
        Draw(SIZES, 32, device=device_backend.device, **options)
    )


def outcome(operator, forward, call):
    return [*chain(*both_passes(forward, call, operator.differentiable))]


def as_custom_operator(operator, call):
    return getattr(torch.ops.unihead_ops, operator.name)(*call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_agree_with_the_reference(case, dtype):
    operator, example = case
    call = example(dtype=dtype)
    expected = outcome(operator, operator.reference, widened(call, torch.float64))
    assert relative_error(outcome(operator, operator, call), expected) < tolerance(dtype)


def test_a_mode_sees_both_passes_and_changes_nothing(case):
    operator, example = case
    direct = outcome(operator, operator, example())
    with record_operators() as calls:
        watched = outcome(operator, operator, example())
    assert calls[0].operator.name() == f"unihead_ops::{operator.name}"
    assert len(calls) >= 2
    assert relative_error(watched, direct) < 1e-6


def test_the_fake_kernels_and_autograd_pass_opcheck(case):
    operator, example = case
    checks = "test_schema", "test_faketensor", "test_autograd_registration"
    with record_operators() as calls:
        outcome(operator, operator, example())
    torch.library.opcheck(calls[0].operator, tuple(example()), test_utils=checks)
    with torch.no_grad():
        torch.library.opcheck(calls[1].operator, calls[1].arguments, test_utils=checks[:2])


def test_the_profiler_and_the_flop_counter_see_it(case):
    operator, example = case
    call = example()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        operator(call)
    assert f"unihead_ops::{operator.name}" in {event.name for event in profile.events()}
    with FlopCounterMode(display=False) as counter:
        operator(call)
    assert counter.get_total_flops() == (operator.flops(call) if operator.flops else 0)


def test_a_stored_program_runs_where_the_kernels_cannot(case, monkeypatch):
    operator, example = case
    expected = outcome(operator, operator, example())
    monkeypatch.setattr(selection, "_why_unusable", lambda *_: "they are distrusted")
    monkeypatch.setattr(selection.Kernels, "run", None)
    actual = outcome(operator, partial(as_custom_operator, operator), example())
    assert relative_error(actual, expected) < 1e-4
