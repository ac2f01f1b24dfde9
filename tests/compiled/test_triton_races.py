"""No Triton kernel lets a wgmma read shared memory that is being refilled."""

import pytest
import torch

from tests.compiled.triton_compiler import compile_launches
from tests.compiled.wgmma import has_race, pending_operands
from tests.compiled.workloads import TRITON_OPERATORS, channel, examples

pytest.importorskip("triton")


def with_tf32(workload, **arguments):
    torch.set_float32_matmul_precision("high")
    try:
        workload(dtype=torch.float32, **arguments)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("workload", "arguments"),
    [
        (examples, {"names": TRITON_OPERATORS}),
        *((channel, {"head_size": size}) for size in (48, 64)),
        (with_tf32, {"workload": channel}),
    ],
)
def test_no_kernel_races(workload, arguments):
    kernels = compile_launches(workload, 90, **arguments)
    assert [kernel.name for kernel in kernels if has_race(kernel.ttgir)] == []


def test_the_gram_loop_is_still_pipelined():
    gram = compile_launches(channel, 90)[0]
    assert pending_operands(gram.ttgir) == [(4, 3), (4, 3)]


def ring(slots, pendings):
    """The skeleton of a loop that prefetches two tiles, as Triton prints it."""
    return f"""
    %ring = ttg.local_alloc : () -> !ttg.memdesc<{slots}x64x64xf16, #shared, #smem, mutable>
    %first = ttg.memdesc_index %ring[%c0] : !ttg.memdesc<{slots}x64x64xf16>
    %copy0 = ttg.async_copy_global_to_local %pointers, %first : tensor<64x64x!tt.ptr<f16>>
    %second = ttg.memdesc_index %ring[%c1] : !ttg.memdesc<{slots}x64x64xf16>
    %copy1 = ttg.async_copy_global_to_local %pointers, %second : tensor<64x64x!tt.ptr<f16>>
    %total = scf.for %turn = %c0 to %count step %c1 iter_args(%sum = %zeros) {{
      %tile = ttg.memdesc_index %ring[%read] : !ttg.memdesc<{slots}x64x64xf16>
      %turned = ttg.memdesc_trans %tile : !ttg.memdesc<64x64xf16>
      %dot = ttng.warp_group_dot %registers, %turned, %sum {{isAsync = true}} : tensor<64x64xf16>
      %done:2 = ttng.warp_group_dot_wait %dot, %turned {{pendings = {pendings} : i32}}
      %next = ttg.memdesc_index %ring[%write] : !ttg.memdesc<{slots}x64x64xf16>
      %copy = ttg.async_copy_global_to_local %pointers, %next : tensor<64x64x!tt.ptr<f16>>
      scf.yield %done#0
    }}
    tt.return
    """


@pytest.mark.parametrize(
    ("slots", "pendings", "races"), [(2, 1, True), (3, 1, False), (2, 0, False)]
)
def test_a_race_is_recognised(slots, pendings, races):
    assert has_race(ring(slots, pendings)) == races
