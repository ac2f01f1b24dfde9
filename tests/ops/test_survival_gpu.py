"""Streams, graphs and devices, which only a real GPU has."""

import pytest
import torch

from tests.ops.compare import assert_accurate, assert_same, incoming_gradient, run
from tests.ops.test_survival_autograd import deterministic
from tests.ops.test_survival_inputs import every_case, floats

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@every_case
def test_a_side_stream(case):
    """The inputs are filled late, so a kernel on any other stream would read NaN."""
    source = case.arguments("cuda")
    expected = run(case.function, source)
    late = {name: torch.full_like(source[name], torch.nan) for name in floats(source)}
    grad_output = incoming_gradient(expected["output"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        for name, tensor in late.items():
            tensor.copy_(source[name].detach()).requires_grad_()
        actual = run(case.function, {**source, **late}, grad_output)
    torch.cuda.synchronize()
    assert_same(actual, expected)


@every_case
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_graph_capture(case, is_deterministic, dtype):
    """Capture fails on any host synchronisation, and on memory from outside PyTorch's allocator."""
    arguments, later = case.arguments("cuda", dtype), case.arguments("cuda", dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with deterministic(is_deterministic):
        with torch.cuda.stream(stream):
            grad_output = incoming_gradient(run(case.function, arguments)["output"])
        with torch.cuda.graph(graph, stream=stream):
            captured = run(case.function, arguments, grad_output)
    for name in floats(arguments):
        arguments[name].detach().copy_(later[name].detach())
    graph.replay()
    assert_same(captured, run(case.function, later), max(1e-5, 2 * torch.finfo(dtype).eps))


@every_case
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(case):
    assert_accurate(case.function, case.reference, case.arguments("cuda:1"))
    assert torch.cuda.current_device() == 0
