"""What the drop-in tests share."""

from collections.abc import Mapping
from contextlib import contextmanager
from unittest import mock

import torch

from unihead_ops._backends import Backend


@torch.no_grad()
def randomize(model):
    """Weights that keep signals alive, and put samples between pixels.

    Libraries start their offsets at whole pixels, where gradients follow other conventions.
    """
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "offset" in name:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    return model


@contextmanager
def launched_kernels():
    """Collects the name of each compiled kernel that runs."""
    names = []
    launch = Backend.launch

    def recording_launch(backend, kernel, **fields):
        names.append(kernel)
        launch(backend, kernel, **fields)

    with mock.patch.object(Backend, "launch", recording_launch):
        yield names


def ran_both_passes(kernels, operator):
    ours = [name for name in kernels if name.startswith(operator)]
    return any("forward" in name for name in ours) and any("backward" in name for name in ours)


def float_tensors(nested):
    if isinstance(nested, torch.Tensor):
        return [nested] if nested.is_floating_point() else []
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in float_tensors(item)]
    return []


def outputs_and_gradients(run, leaves):
    """The float tensors that `run()` returns, and each leaf's gradient for a seeded cotangent."""
    torch.manual_seed(0)
    outputs = float_tensors(run())
    live = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(2)
    cotangents = [torch.randn(output.shape, generator=generator).to(output) for output in live]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    return outputs, torch.autograd.grad(live, leaves, cotangents, materialize_grads=True)


def assert_same(actual, expected, tolerance):
    """Compares results of `outputs_and_gradients`, each tensor relative to its own magnitude."""
    for actual_tensors, expected_tensors in zip(actual, expected, strict=True):
        # A gradient that is zero in theory (a bias before a norm) holds only rounding noise.
        scales = [t.nan_to_num(0, 0, 0).abs().max().item() for t in expected_tensors]
        floor = 1e-3 * sorted(scales)[len(scales) * 3 // 4]
        assert floor > 0
        for ours, theirs, scale in zip(actual_tensors, expected_tensors, scales, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(scale, floor))
