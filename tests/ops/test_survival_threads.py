"""Every operator among threads and processes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from tests.ops.compare import assert_same, run, using_threads
from tests.ops.test_survival_inputs import every_case


@every_case
@pytest.mark.parametrize("count", [2, 7])
def test_any_thread_count_gives_the_same_values(case, count):
    arguments = case.arguments(batch=1, height=17, width=23)
    with using_threads(1):
        expected = run(case.function, arguments)
    with using_threads(count):
        assert_same(run(case.function, arguments), expected)


@every_case
def test_one_thread_means_one_thread(case):
    """The process spends no processor time beyond that of the calling thread."""
    arguments = case.arguments(height=64, width=64)
    with using_threads(1):
        process, thread = time.process_time(), time.thread_time()
        while time.thread_time() - thread < 0.2:
            run(case.function, arguments)
        process, thread = time.process_time() - process, time.thread_time() - thread
    assert process < 1.2 * thread


@every_case
def test_python_threads(case):
    inputs = [case.arguments(height=9 + index) for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda arguments: case.function(**arguments), inputs))
    for arguments, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(output, case.function(**arguments))


@every_case
def test_forked_loader_workers(case):
    """A child of a process that has used OpenMP hangs if it starts a team of its own."""
    arguments = case.arguments(height=17, width=23)
    with using_threads(2):
        expected = case.function(**arguments)
        loader = DataLoader(
            [0],
            collate_fn=lambda _: case.function(**arguments).detach(),
            num_workers=1,
            multiprocessing_context="fork",
            timeout=60,
        )
        torch.testing.assert_close(next(iter(loader)), expected)
