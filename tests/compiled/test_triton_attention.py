"""The machine code of both attention operators' Triton kernels, at the detector's real sizes."""

import pytest
import torch

from tests.compiled.triton_compiler import ARCHITECTURES, SHARED_MEMORY_LIMIT, compile_launches
from tests.compiled.workloads import channel, dual_axial

pytest.importorskip("triton")

# Triton would compile anew for an integer that becomes 1, or a multiple of 16.
OTHER_PYRAMIDS = [[16, 32, 16, 16, 4, 4, 16, 1, 1, 1], [9, 13, 5, 7, 3, 4, 2, 2, 1, 1]]


def in_float32(operator, matmul_precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(matmul_precision)
    try:
        operator(dtype=torch.float32, heads=1, head_size=16)
    finally:
        torch.set_float32_matmul_precision(before)


# Each operator's launches in order, and whether each is a matrix product.
LAUNCHES = {
    dual_axial: [
        ("dual_axial_forward", True),
        ("dual_axial_backward_queries", True),
        ("dual_axial_backward_keys", True),
        ("dual_axial_backward_values", False),
    ],
    channel: [
        ("partial_grams", True),
        ("channel_softmax", False),
        ("apply_level_matrices", True),
        ("partial_grams", True),
        ("channel_softmax_backward", False),
        ("channel_token_gradients", True),
    ],
}

every_operator = pytest.mark.parametrize("operator", LAUNCHES)


@every_operator
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
def test_half_precision_kernels_are_lean(operator, architecture, dtype):
    launches = compile_launches(operator, architecture, dtype=dtype)
    assert [(kernel.name, kernel.uses_tensor_cores) for kernel in launches] == LAUNCHES[operator]
    for kernel in launches:
        assert kernel.fits, kernel
        assert kernel.has_16_byte_loads, kernel
        assert kernel.has_16_byte_stores or "softmax" in kernel.name, kernel
        assert not kernel.has_atomics, kernel


@every_operator
@pytest.mark.parametrize("sizes", OTHER_PYRAMIDS, ids=["round", "odd"])
def test_a_new_image_or_batch_size_compiles_nothing(operator, sizes):
    usual, other = (
        compile_launches(operator, 90),
        compile_launches(operator, 90, sizes=sizes, batch=1),
    )
    assert [kernel.key for kernel in other] == [kernel.key for kernel in usual]


@every_operator
def test_float32_uses_tensor_cores_only_when_allowed(operator):
    exact, rounded = (
        compile_launches(in_float32, 80, operator=operator, matmul_precision=precision)
        for precision in ("highest", "high")
    )
    assert not any(kernel.uses_tensor_cores for kernel in exact)
    assert [(kernel.name, kernel.uses_tensor_cores) for kernel in rounded] == LAUNCHES[operator]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (dual_axial, {}),
        (dual_axial, {"heads": 3, "head_size": 5, "stripe": 3}),
        (dual_axial, {"heads": 4, "head_size": 32}),
        (dual_axial, {"heads": 1, "head_size": 128}),
        (channel, {}),
        (channel, {"heads": 3, "head_size": 21, "normalize": False}),
        (channel, {"heads": 1, "head_size": 512}),
    ],
)
def test_other_shapes_fit_a_consumer_card(operator, shape, architecture, dtype):
    for kernel in compile_launches(operator, architecture, dtype=dtype, **shape):
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT, kernel
