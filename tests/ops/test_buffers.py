"""Large CPU buffers, whose memory is recycled."""

import importlib.util
import io
import mmap
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import unihead_ops
from tests.ops.compare import run
from tests.ops.test_survival_inputs import every_case
from unihead_ops._backends import memory
from unihead_ops._backends.memory import new_buffer
from unihead_ops.ops.tower.linear import linear

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")

LIKE, SHAPE = torch.empty(0), (1100, 1024)


@pytest.fixture(autouse=True)
def _no_idle_blocks():
    unihead_ops.empty_cache()


def idle_blocks():
    return len(memory._blocks.idle)


def test_memory_comes_back_only_when_nothing_refers_to_it():
    first = new_buffer(LIKE, SHAPE)
    address, view = first.data_ptr(), first[3:].numpy()
    del first
    second = new_buffer(LIKE, SHAPE)
    assert second.data_ptr() != address
    del view
    assert new_buffer(LIKE, (1500, 1024), torch.int32).data_ptr() == address


def test_changing_sizes_do_not_pile_up():
    for rows in range(1100, 4000, 100):
        new_buffer(LIKE, (rows, 1024))
    assert idle_blocks() == 2
    unihead_ops.empty_cache()
    assert idle_blocks() == 0


def test_saving_a_result_shows_nothing_of_an_earlier_one():
    new_buffer(LIKE, (2000, 1024)).fill_(7)
    file = io.BytesIO()
    torch.save(new_buffer(LIKE, SHAPE).zero_(), file)
    assert torch.full((4,), 7.0).numpy().tobytes() not in file.getvalue()


def test_the_cache_stays_within_twice_the_peak():
    for count in (8, 4, 2, 1):
        buffers = [new_buffer(LIKE, (8 // count, 1 << 20)) for _ in range(count)]
        del buffers
    assert sum(map(len, memory._blocks.idle)) == 2 * (32 << 20)


def test_nothing_is_kept_under_a_limit_on_address_space():
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (min(2**46, before[1] % 2**64), before[1]))
    try:
        new_buffer(LIKE, SHAPE)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert idle_blocks() == 0


def test_a_python_without_the_madvise_constants_recycles_too(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_FREE", raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    buffers = importlib.util.module_from_spec(memory.__spec__)
    memory.__spec__.loader.exec_module(buffers)
    buffers.new_buffer(LIKE, SHAPE).fill_(1)
    assert len(buffers._blocks.idle) == 1


def test_a_buffer_can_be_changed_in_place_and_differentiated():
    x, weight = torch.randn(1100, 8), torch.randn(1024, 8, requires_grad=True)
    results = [linear(x, weight, None).relu_(), (x @ weight.T).relu_()]
    assert len(memory._blocks.in_use) > 0
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.mean(), weight) for y in results))


@every_case
def test_public_operators_return_ordinary_tensors(case, monkeypatch):
    monkeypatch.setattr(memory, "_LARGE_FROM_BYTES", 1)
    for name, result in run(case.function, case.arguments(batch=1, height=5, width=7)).items():
        assert result.untyped_storage().resizable(), name


def test_threads_never_share_a_block():
    def holds_its_value(value):
        return bool((new_buffer(LIKE, SHAPE).fill_(value) == value).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(holds_its_value, range(100)))


def overwrite(tensor):
    tensor[0, 0] = 2
    sys.exit(idle_blocks())


def test_a_forked_child_has_its_own_memory_and_no_idle_blocks():
    live = new_buffer(LIKE, SHAPE).fill_(1)
    new_buffer(LIKE, SHAPE)
    child = multiprocessing.get_context("fork").Process(target=overwrite, args=(live,))
    child.start()
    child.join()
    assert (child.exitcode, live[0, 0]) == (0, 1)


def test_too_large_a_buffer_is_pytorchs_error():
    with pytest.raises(RuntimeError, match="allocate"):
        new_buffer(LIKE, (2**58,))
