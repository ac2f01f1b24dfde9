"""A replayed plan does what the launch code did, on other values at other addresses."""

import weakref
from itertools import chain
from unittest import mock

import pytest
import torch

from tests.backends import activate
from tests.ops.cases import CASES
from tests.ops.compare import incoming_gradient, is_float
from tests.ops.test_survival_autograd import deterministic
from tests.ops.test_survival_inputs import LAYOUTS
from unihead_ops._backends import Kernels, backend_for
from unihead_ops._backends.cuda import card_of
from unihead_ops._core import plans
from unihead_ops._core.examples import Draw, both_passes, relative_error
from unihead_ops._core.operator import REGISTRY, forget_routes
from unihead_ops._core.plans import Plan


@pytest.fixture(params=["emulated", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setattr(plans, "RECORD_AFTER_RUNS", 0)
    with activate(request.param) as active:
        features = torch.empty(0, device=active.device)
        card_of(backend_for(features), features.device)  # As a signature's first run would ask.
        yield active.device


def seeded(example, device, seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    return example(Draw([3, 4, 2, 2], 32, dtype, device, batch=2, generator=generator))


@pytest.mark.parametrize(
    ("operator", "example"),
    [(x, example) for x in REGISTRY.values() for example in x.examples if x.name != "linear"],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_operator_replays_both_passes(device, monkeypatch, operator, example):
    def outcome(seed):
        call = seeded(example, device, seed, torch.float16)
        return [*chain(*both_passes(operator, call, operator.differentiable))]

    expected = outcome(1)
    forget_routes()
    outcome(2)
    with monkeypatch.context() as patch:
        patch.setattr(type(operator.implementations[0]), "run", None)
        assert relative_error(outcome(1), expected) < 1e-3  # Atomics may add in another order.


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_another_layout_or_setting_gets_a_plan_of_its_own(device, case):
    def outcome(function, arguments):
        output = function(**arguments).mul_(1)  # A result may be changed in place.
        leaves = [x for x in arguments.values() if is_float(x)]
        return [output, *torch.autograd.grad(output, leaves, incoming_gradient(output))]

    for layout, is_deterministic in [*((x, False) for x in LAYOUTS), (LAYOUTS[0], True)]:
        for launch_code in (Kernels.run, None):
            arguments = case.arguments(device, batch=1, height=3, width=4)
            name, features = next(iter(arguments.items()))
            arguments[name] = layout(features.detach()).requires_grad_()
            expected = outcome(case.reference, arguments)
            with deterministic(is_deterministic), mock.patch.object(Kernels, "run", launch_code):
                assert relative_error(outcome(case.function, arguments), expected) < 1e-4


def recorded(function, *tensors):
    plan = Plan(patience=0)
    plan.run(lambda given: function(*given), tensors)
    return plan.replay


def test_views_follow_their_tensors():
    def function(a, b):
        total = a.new_empty(2, 3)
        torch.add(a[1:], b.T[:2], out=total)
        total[0].mul_(2)
        return {"total": total[:, 1:], "same": [b, None]}

    one = torch.randn(3, 3)
    replay = recorded(function, one, one)
    a, b = torch.randn(5, 3, 3)[2:4]
    torch.testing.assert_close(replay(a, b), function(a, b))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a * a.tolist()[0],
        torch.ones(2).add,
        lambda a: a.view(torch.int32),
    ],
    ids=["reads a value", "takes a tensor from elsewhere", "reinterprets"],
)
def test_what_cannot_be_repeated_is_not(function):
    assert recorded(function, torch.ones(2)) is None


def test_a_plan_keeps_no_tensor_and_frees_its_own_early():
    alive = []

    def function(a):
        for _ in range(2):
            scratch = a + 1
            plans.thread.recording.note(count_living, [scratch], {})
        return a + 2

    def count_living(scratch):
        seen.append(weakref.ref(scratch))
        alive.append(sum(each() is not None for each in seen))

    tensor, seen = torch.ones(2), []
    replay, given = recorded(function, tensor), weakref.ref(tensor)
    replay(tensor)
    del tensor
    assert (alive, given()) == ([1, 1], None)
