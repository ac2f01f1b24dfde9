"""The null GPU notices what the other tests rely on it to notice."""

import ctypes

import pytest
import torch

from tests.null_gpu import call
from tests.null_gpu.counters import counting, library
from tests.null_gpu.shadow import shadowed


def count_a_sum_that_is_read():
    x = torch.ones(8, device="cuda")
    with counting() as counts:
        (x + 1).sum().item()
    return counts


def test_launches_transfers_and_waits_are_counted():
    counts = call(count_a_sum_that_is_read)
    assert (counts.launches.total(), counts.transfers.total(), counts.waits.total()) == (2, 1, 1)


def read_back_a_table_and_a_result():
    table = torch.tensor([[3, 4], [1, 2]], device="cuda")
    return table.tolist(), table.repeat(2, 1).tolist()


def test_only_an_uploaded_table_has_values():
    assert call(read_back_a_table_and_a_result) == ([[3, 4], [1, 2]], [[0, 0]] * 4)


def convolve_without_tf32():
    x = torch.ones(1, 1, 3, 3, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), counting() as counts:
        torch.conv2d(x, x)
    return counts


def test_cudnn_runs_without_tf32():
    assert call(convolve_without_tf32).launches["cudnnConvolutionForward"] == 1


def launch(grid_y=1, threads=32, shared_bytes=0):
    sizes = (1, grid_y, 1, threads, 1, 1, shared_bytes)
    status = library().cuLaunchKernel(*[None, *map(ctypes.c_uint, sizes), None, None, None])
    library().cudaGetLastError()
    return status


@pytest.mark.parametrize(
    "excess", [{"grid_y": 65_536}, {"threads": 0}, {"threads": 1025}, {"shared_bytes": 49_153}]
)
def test_a_launch_past_the_cards_limits_fails(excess):
    assert call(launch) == 0
    assert call(launch, **excess) != 0


def capture_beside_the_default_stream():
    x = torch.ones(8, device="cuda")
    with counting() as counts, torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        with torch.cuda.stream(torch.cuda.default_stream()):
            x.mul_(2)
    return counts


def test_a_launch_that_a_capture_would_miss_is_counted():
    assert call(capture_beside_the_default_stream).uncaptured.total() == 1


def shadowed_product():
    with shadowed():
        x = torch.arange(4.0).view(2, 2).cuda()
        return (x @ x).add_(1).tolist()


def test_the_shadow_gives_values():
    assert call(shadowed_product) == [[3, 4], [7, 12]]
