"""What every operator owes to autograd."""

from contextlib import contextmanager

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.compare import assert_same, incoming_gradient, is_float, run
from tests.ops.recorder import record_operators
from tests.ops.test_survival_inputs import every_case, floats


@contextmanager
def deterministic(enabled=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@every_case
def test_only_the_wanted_gradients_are_computed(device_backend, case):
    arguments = case.arguments(device_backend.device, height=3, width=4)
    everything = run(case.function, arguments)
    for wanted in floats(arguments):
        some = {n: v.detach() if is_float(v) and n != wanted else v for n, v in arguments.items()}
        with record_operators() as calls:
            results = run(case.function, some)
        assert_same(results, {name: everything[name] for name in ("output", wanted)})
        gradients = [gradient for call in calls if call.is_backward for gradient in call.result]
        assert len(gradients) <= 1, wanted


@every_case
@pytest.mark.parametrize("number", [torch.inf, torch.nan])
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_an_overflow_reaches_the_gradients(device_backend, case, number, is_deterministic):
    arguments = case.arguments(device_backend.device, torch.float16, height=3, width=4)
    grad_output = incoming_gradient(case.reference(**arguments))
    grad_output[1, 2, 1] = number
    with deterministic(is_deterministic):
        gradients = run(case.function, arguments, grad_output)
    del gradients["output"]
    assert [name for name, gradient in gradients.items() if gradient.isfinite().all()] == []


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_deterministic_mode_repeats_exactly(device_backend, case, dtype):
    size = 6 if device_backend.name == "emulated" else 40
    arguments = case.arguments(device_backend.device, dtype, height=size, width=size)
    usual = run(case.function, arguments)
    with deterministic():
        first, second = run(case.function, arguments), run(case.function, arguments)
    assert_same(first, second, tolerance=0)
    assert_same(first, usual, max(1e-5, 2 * torch.finfo(dtype).eps))


@every_case
def test_double_backward_is_refused(case):
    arguments = case.arguments()
    leader = arguments[floats(arguments)[0]]
    loss = case.function(**arguments).square().sum()
    (gradient,) = torch.autograd.grad(loss, leader, create_graph=True)
    with pytest.raises(NotImplementedError, match="Double backward is unsupported"):
        gradient.sum().backward()


def as_function_of_its_features(function, arguments):
    name = floats(arguments)[0]
    return lambda features: function(**{**arguments, name: features}), arguments[name].detach()


@every_case
def test_vmap(case):
    function, features = as_function_of_its_features(case.function, case.arguments())
    stacked = torch.stack([features, 2 * features])
    expected = torch.stack([function(item) for item in stacked])
    assert_same({"output": torch.vmap(function)(stacked)}, {"output": expected})


@every_case
def test_forward_mode_is_right_or_refused(case):
    function, features = as_function_of_its_features(
        case.function, case.arguments(dtype=torch.float64)
    )
    step = 1e-6 * torch.randn_like(features)
    expected = (function(features + step) - function(features - step)) / 2
    try:
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(features, step))).tangent
    except NotImplementedError:  # PyTorch's own error, for an eager form that it cannot do.
        assert case.name in ("dcnv3", "ms_deform_attn")
    else:
        assert_same({"tangent": tangent}, {"tangent": expected})


@every_case
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted(case, device):
    def flops(function):
        arguments = case.arguments(device)
        with FlopCounterMode(display=False) as counter:
            output = function(**arguments)
            forward = counter.get_total_flops()
            output.sum().backward()
        return forward, counter.get_total_flops() - forward

    forward, backward = flops(case.function)
    if case.name == "ms_deform_attn":  # PyTorch does not count grid_sample.
        assert forward == 2 * (2 * 35 * 2) * 8 * 4 * 32
    elif case.name == "dcnv3":
        assert forward == 2 * (2 * 35 * 2) * 9 * 4 * 16
    else:
        assert forward == flops(case.reference)[0]
    assert backward == 2 * forward
