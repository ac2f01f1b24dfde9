"""The machine code of the tower's Triton kernels, compiled for the standard pyramid."""

import pytest
import torch

from tests.compiled.triton_compiler import ARCHITECTURES, compile_launches
from tests.compiled.workloads import TOWER_STEPS, drawing, examples, launch
from unihead_ops.ops.tower.depthwise.call import Call as DepthwiseCall
from unihead_ops.ops.tower.layer_norm.call import Call as LayerNormCall

pytest.importorskip("triton")

OVER_ALL_TOKENS = (
    "_bias_gelu",
    "_depthwise_activation_backward",
    "_depthwise_forward",
    "_layer_norm_backward",
    "_layer_norm_forward",
)


def steps(**options):
    examples(TOWER_STEPS, **options)


def rare_links(dtype):
    """Links with each optional tensor absent, at a width that is no power of two."""
    draw = drawing([1, 1], batch=1, dtype=dtype)
    link = draw.tokens(96), draw.weight(96, 1, 1, 1), draw.weight(96), None, None, None, None
    launch("depthwise", DepthwiseCall(*link, draw.sizes, True, 0.1, 1e-5))
    launch("layer_norm", LayerNormCall(draw.rows(96), None, 1e-5, 0.0, False))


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
    kernels = compile_launches(steps, architecture, dtype=dtype)
    assert len({kernel.name for kernel in kernels}) == 18
    for kernel in kernels:
        name = kernel.name
        assert kernel.fits, kernel
        assert not kernel.has_atomics, kernel
        assert not (name == "_einsum" and kernel.uses_tensor_cores)
        if name in ("partial_grams", "apply_level_matrices"):
            assert kernel.uses_tensor_cores == (dtype != torch.float32), kernel
        elif name == "_depthwise_backward":  # Its sums leave room for four channels a thread.
            assert kernel.count(r"STG\.E\.(?:64|128)") > 0, kernel
        elif name in OVER_ALL_TOKENS:
            assert kernel.has_16_byte_loads, kernel
            assert kernel.has_16_byte_stores, kernel


def test_a_new_size_compiles_nothing():
    other = {"sizes": [16, 32, 8, 16, 3, 1, 1, 2, 1, 1], "batch": 1}
    first, second = (
        [kernel.key for kernel in compile_launches(steps, 90, dtype=torch.bfloat16, **arguments)]
        for arguments in ({}, other)
    )
    assert first == second


def test_optional_tensors_and_odd_widths_compile():
    kernels = compile_launches(rare_links, 80, dtype=torch.float16)
    assert len(kernels) == 6
    assert all(kernel.fits for kernel in kernels)
