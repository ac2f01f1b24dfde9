"""The machine code of the tower's Triton kernels, compiled for the standard pyramid."""

import pytest
import torch

from tests.compiled.triton_compiler import ARCHITECTURES, compile_launches
from unihead_ops import use_backend
from unihead_ops._runtime.backend import CUDA
from unihead_ops.ops._levels import level_tokens
from unihead_ops.ops.depthwise import launch as depthwise
from unihead_ops.ops.feed_forward import steps as feed_forward
from unihead_ops.ops.feed_forward.problem import Layers
from unihead_ops.ops.layer_norm import launch as layer_norm

pytest.importorskip("triton")

PYRAMID = [100, 168, 50, 84, 25, 42, 13, 21, 7, 11]


def cit_pair(dtype, sizes=PYRAMID, batch=2):
    """The launches of a pair of CIT blocks, one of each kind, forward and backward."""
    from unihead_ops.ops.level_products import gpu as level_products

    with torch.device("meta"), use_backend(CUDA):
        tokens = torch.empty(batch, sum(level_tokens(sizes)), 512, dtype=dtype)
        rows = tokens.view(-1, 256)
        _, normal, inverse_deviation = layer_norm.forward(rows, rows, 1e-5, 0.25, True)
        layer_norm.backward(rows, rows, normal, inverse_deviation, 0.25)

        streams, expand = tokens.view(-1, 2, 256), tokens.new_empty(2, 512, 256)
        layers = Layers(expand, torch.empty(2, 512), expand.mT, tokens.new_empty(2, 256))
        _, kept = feed_forward.forward(streams, streams, layers, 1e-5, True)
        feed_forward.backward(streams, kept, layers, [True] * 5)

        vector, moments = torch.empty(512), torch.empty(2, len(sizes) // 2, 512)
        link = tokens, torch.empty(512, 1, 3, 3), vector, moments, vector, vector
        depthwise.forward(*link, torch.empty(2, 512), sizes, True, 0.1, 1e-5)
        depthwise.backward(tokens, moments, moments, *link, sizes, True)

        level_products.linear(tokens, level_products.outer(tokens, None, sizes), sizes)


def rare_links(dtype):
    """Links with each optional tensor absent, at a width that is no power of two."""
    with torch.device("meta"), use_backend(CUDA):
        tokens, vector = torch.empty(1, 1, 96, dtype=dtype), torch.empty(96, dtype=dtype)
        link = tokens, torch.empty(96, 1, 1, 1, dtype=dtype), vector, None, None, None
        _, moments, _ = depthwise.forward(*link, None, [1, 1], False, 0.1, 1e-5)
        depthwise.backward(tokens, None, moments, *link, [1, 1], True)
        _, normal, inverse_deviation = layer_norm.forward(tokens[0], None, 1e-5, 0.0, False)
        layer_norm.backward(None, normal, normal, inverse_deviation, 0.0)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        *((architecture, torch.bfloat16) for architecture in ARCHITECTURES),
        pytest.param(90, torch.float16, marks=pytest.mark.slow),
        pytest.param(90, torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_machine_code(architecture, dtype):
    kernels = {k.name: k for k in compile_launches(cit_pair, architecture, dtype=dtype)}
    assert len(kernels) == 10
    for name, kernel in kernels.items():
        assert kernel.fits, kernel
        assert not kernel.has_atomics, kernel
        if name in ("partial_grams", "apply_level_matrices"):
            assert kernel.uses_tensor_cores == (dtype != torch.float32), kernel
        elif name == "_depthwise_backward":  # Its sums leave room for four channels a thread.
            assert kernel.count(r"STG\.E\.(?:64|128)") > 0, kernel
        elif name not in ("_depthwise_finish_moments", "sum_partial_grams"):
            assert kernel.has_16_byte_loads, kernel
            assert kernel.has_16_byte_stores, kernel


def test_a_new_size_compiles_nothing():
    other = {"sizes": [16, 32, 8, 16, 3, 1, 1, 2, 1, 1], "batch": 1}
    first, second = (
        [kernel.key for kernel in compile_launches(cit_pair, 90, dtype=torch.bfloat16, **arguments)]
        for arguments in ({}, other)
    )
    assert first == second


def test_optional_tensors_and_odd_widths_compile():
    kernels = compile_launches(rare_links, 80, dtype=torch.float16)
    assert len(kernels) == 5
    assert all(kernel.fits for kernel in kernels)
