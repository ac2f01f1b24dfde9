"""How the CPU kernels split their work for a server. One thread runs the tasks in turn."""

import pytest
import torch

from benchmarks import splits
from tests.ops.compare import assert_same, run, using_threads
from tests.ops.test_survival_inputs import every_case

THREADS = 64
# Their work is on one small matrix for each head, and does not grow with the image.
UNSPLIT = {"channel_softmax", "channel_softmax_backward"}
WORKLOADS = dict(splits.workloads())


@pytest.mark.parametrize("name", WORKLOADS)
def test_one_image_gives_each_thread_a_task(name):
    kernels = splits.parallel_loops(WORKLOADS[name](), THREADS, runs=2 if name == "tower" else 4)
    assert len(kernels.keys() - UNSPLIT) >= 2
    for kernel in kernels.keys() - UNSPLIT:
        longest = max(kernels[kernel], key=sum)
        assert len(longest) >= THREADS, kernel


@every_case
def test_many_threads_give_the_same_values_and_repeat_them_exactly(case):
    arguments = case.arguments(batch=1, height=50, width=84)
    with using_threads(1):
        expected = run(case.function, arguments)
    with using_threads(THREADS):
        first, second = (run(case.function, arguments) for _ in range(2))
    assert_same(first, expected)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_tasks_go_to_the_first_free_thread():
    assert splits.finish_time([3, 1, 1, 2], threads=2) == 4
