"""Addresses past 2³¹ elements."""

import mmap

import pytest
import torch

from tests.ops.compare import assert_same, incoming_gradient, run
from tests.ops.test_survival_inputs import every_case, floats


def spread_out(tensor, axis):
    """The same values, with the last index along `axis` more than 2³¹ elements from the first.

    The stride itself fits in 32 bits. On the CPU, only the pages that hold values take memory.
    """
    inner = tensor.movedim(axis, 0)
    stride = 2**31 // (len(inner) - 1) // 64 * 64 + 64
    count = stride * (len(inner) - 1) + inner[0].numel()
    if tensor.is_cuda:
        storage = tensor.new_empty(count)
    else:
        storage = torch.frombuffer(mmap.mmap(-1, count * tensor.itemsize), dtype=tensor.dtype)
    far = storage.as_strided(inner.shape, (stride, *inner[0].contiguous().stride()))
    return far.copy_(inner).movedim(0, axis)


@every_case
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_far_addresses(device_backend, case, axis, dtype):
    arguments = case.arguments(device_backend.device, dtype, batch=3, height=3, width=4)
    expected = run(case.function, arguments)
    batched = [name for name in floats(arguments) if arguments[name].shape[0] == 3]
    far = {name: spread_out(arguments[name].detach(), axis).requires_grad_() for name in batched}
    grad_output = spread_out(incoming_gradient(expected["output"]), axis)
    actual = run(case.function, {**arguments, **far}, grad_output)
    assert_same(actual, expected, max(1e-5, 2 * torch.finfo(dtype).eps))


@every_case
@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 70 * 2**30,
    reason="needs a GPU with 80 GB",
)
def test_a_batch_of_more_than_two_billion_elements(case):
    """Every image is the same, so the last must come out as it does alone."""
    arguments = case.arguments("cuda", torch.float16, batch=1, height=32, width=32)
    expected = run(case.function, arguments)
    batched = [name for name in floats(arguments) if arguments[name].shape[0] == 1]
    batch = 2**31 // arguments[batched[0]].numel() + 2

    def repeated(tensor):
        return tensor.detach().expand(batch, *tensor.shape[1:]).contiguous()

    large = {name: repeated(arguments[name]).requires_grad_() for name in batched}
    grad_output = repeated(incoming_gradient(expected["output"]))
    actual = run(case.function, {**arguments, **large}, grad_output)
    names = ["output", *batched]
    assert_same({n: actual[n][-1:] for n in names}, {n: expected[n] for n in names}, 2e-3)
