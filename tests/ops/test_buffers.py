"""Large CPU results, whose memory is recycled."""

import io
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import unihead_ops
from unihead_ops.ops import _buffers
from unihead_ops.ops._buffers import new_buffer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")

LIKE, SHAPE = torch.empty(0), (1100, 1024)


@pytest.fixture(autouse=True)
def _no_idle_blocks():
    unihead_ops.empty_cache()


def idle_blocks():
    return sum(map(len, _buffers._idle.values()))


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


def test_results_can_be_changed_in_place_and_differentiated():
    x, offset = torch.randn(1, 2, 130, 130), torch.zeros(1, 2, 130, 130)
    weight = torch.randn(64, 2, 1, 1, requires_grad=True)
    results = [
        output.relu_()
        for output in (unihead_ops.deform_conv2d(x, offset, weight), torch.conv2d(x, weight))
    ]
    assert not results[0].untyped_storage().resizable()
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(output.mean(), weight) for output in results]
    torch.testing.assert_close(*gradients)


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
