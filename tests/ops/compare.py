"""Runs an operator forward and backward, and judges its error."""

from contextlib import contextmanager

import pytest
import torch

from unihead_ops import use_backend

FEATURE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def convert(arguments, device="cpu", dtype=torch.float32, precise=()):
    """Fresh leaves on `device`. Those named in `precise` are never narrower than float32."""
    wide = torch.promote_types(dtype, torch.float32)
    return {
        name: value.detach().to(device, wide if name in precise else dtype).requires_grad_()
        if is_float(value)
        else value
        for name, value in arguments.items()
    }


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def incoming_gradient(output):
    """The same numbers in every type, since bfloat16 holds them exactly."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return ((values * 16).round() / 16).to(output)


@contextmanager
def poisoned_buffers():
    """Fills PyTorch's uninitialised tensors with NaN, so that what a kernel leaves out shows."""

    def poisoned(allocate):
        def allocate_nan(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return allocate_nan

    with pytest.MonkeyPatch.context() as patch:
        for name in ("empty", "empty_like", "empty_strided"):
            patch.setattr(torch, name, poisoned(getattr(torch, name)))
        for name in ("new_empty", "new_empty_strided"):
            patch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))
        yield


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(function, arguments, grad_output=None):
    """The output, and the gradient of each argument that wants one, by name."""
    leaves = {n: v for n, v in arguments.items() if is_float(v) and v.requires_grad}
    with poisoned_buffers():
        output = function(**arguments)
        grad_output = incoming_gradient(output) if grad_output is None else grad_output
        gradients = torch.autograd.grad(output, list(leaves.values()), grad_output)
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_accurate(function, reference, arguments, oracle=None, redraw=None):
    """Against float64, each error is at most twice the eager form's, or a few roundings.

    A result of only a few numbers misses that by chance, as often as the eager form misses it
    against ours. Given `redraw`, which makes new arguments, such a miss is judged over 32 draws.
    """
    for name, (squares, count) in _squared_errors(function, reference, arguments, oracle).items():
        if redraw and count < 4 and not squares[0] <= squares[1:].max():
            more = [_squared_errors(function, reference, redraw(), oracle) for _ in range(31)]
            squares += sum(draw[name][0] for draw in more)
        error, *bounds = squares.sqrt().tolist()
        assert error <= max(bounds), f"{name}: error {error:.3g}, allowed {max(bounds):.3g}"


def _squared_errors(function, reference, arguments, oracle):
    """For each result: the squares of its error and of its two bounds, and how many numbers."""
    exact = run(oracle or reference, convert(arguments, "cpu", torch.float64))
    eager, actual = run(reference, arguments), run(function, arguments)
    rounding = torch.finfo(actual["output"].dtype).eps
    results = {}
    for name, expected in exact.items():
        assert actual[name].dtype == eager[name].dtype, name
        assert actual[name].shape == expected.shape, name
        error, eager_error = ((r[name].cpu() - expected).norm() for r in (actual, eager))
        norms = torch.stack([error, 2 * eager_error, 4 * rounding * expected.norm()])
        results[name] = norms.square(), expected.numel()
    return results


def assert_same(actual, expected, tolerance=1e-5):
    """Two results of `run` agree, within `tolerance` of each one's largest value."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        scale = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(
            actual[name].cpu().double(),
            wanted.cpu().double(),
            rtol=0,
            atol=tolerance * scale,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def eager(function):
    def call(**arguments):
        with use_backend("eager"):
            return function(**arguments)

    return call
