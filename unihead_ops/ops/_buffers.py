"""Memory for the kernels' large CPU tensors, which is used again once they are gone.

PyTorch caches GPU memory, but leaves CPU memory to the C library, which maps each large buffer
afresh. The system then faults in and zeroes every page, and that can cost more than the kernel
that fills it. Idle memory here stays the system's to take back whenever it runs short.
"""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_RECYCLED_FROM_BYTES = 4 << 20

# Blocks by their size, a power of two. What a tensor leaves of its block is never touched.
# No lock guards this, since a tensor can die, and come here, in the middle of any other code.
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)


def new_buffer(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for launch code. A large CPU tensor's storage cannot be resized."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _RECYCLED_FROM_BYTES or not like.is_cpu or sys.platform != "linux":
        return like.new_empty(shape, dtype=dtype)
    try:
        block = _take(1 << (size - 1).bit_length())
    except (OSError, OverflowError):
        empty_cache()
        return like.new_empty(shape, dtype=dtype)  # Which succeeds now, or says what it needed.
    lease = memoryview(block)[:size]  # The storage holds it for as long as it lives.
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype).resize_(tuple(shape))


def empty_cache() -> None:
    """Returns to the system the CPU memory that the operators have kept for their next call."""
    _idle.clear()


def _take(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        return _idle[size].pop()
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Not every kernel has huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    # Where the system cannot be offered the pages, the block is dropped.
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_FREE)
        _idle[len(block)].append(block)


# A child would hold on to its own copy of every idle page that its parent went on to use.
if sys.platform == "linux":
    os.register_at_fork(before=empty_cache)
