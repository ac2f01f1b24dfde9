"""Runs an operator forward and backward, and judges its error."""

from contextlib import contextmanager

import pytest
import torch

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


def run(function, arguments, grad_output=None):
    """The output, and the gradient of each argument that wants one, by name."""
    leaves = {n: v for n, v in arguments.items() if is_float(v) and v.requires_grad}
    with poisoned_buffers():
        output = function(**arguments)
        grad_output = incoming_gradient(output) if grad_output is None else grad_output
        gradients = torch.autograd.grad(output, list(leaves.values()), grad_output)
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_accurate(function, reference, arguments, oracle=None):
    """Against float64, each error is at most twice the eager form's, or a few roundings."""
    exact = run(oracle or reference, convert(arguments, "cpu", torch.float64))
    eager, actual = run(reference, arguments), run(function, arguments)
    rounding = torch.finfo(actual["output"].dtype).eps
    for name, expected in exact.items():
        assert actual[name].dtype == eager[name].dtype, name
        assert actual[name].shape == expected.shape, name
        error, eager_error = ((r[name].cpu() - expected).norm() for r in (actual, eager))
        allowed = max(2 * eager_error, 4 * rounding * expected.norm())
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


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
