"""Memory for the kernels' large CPU tensors.

PyTorch caches GPU memory, but leaves CPU memory to the C library, which maps each large tensor
afresh. The system then faults in and zeroes every page, and that can cost more than the kernel
that fills it. So buffers are used again once their tensors are gone. While idle, their pages stay
the system's to take back whenever it runs short.
"""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from unihead_ops._backends.selection import backend_for
from unihead_ops._core.passes import Allocate

_LARGE_FROM_BYTES = 4 << 20
# A Python built against old headers, as conda-forge's is, lacks the names of Linux's numbers.
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", 14)


def new_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, on huge pages where a large CPU tensor can have them."""
    result = like.new_empty(shape, dtype=dtype)
    if result.is_cpu and result.nbytes >= _LARGE_FROM_BYTES:
        backend = backend_for(result)
        if not backend.is_gpu:
            backend.launch("advise_huge_pages", buffer=result.view(-1), bytes=result.nbytes)
    return result


def new_buffer(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """The same in recycled memory, which cannot be resized, so no public operator returns it."""
    if not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_FROM_BYTES or not _can_recycle():
        return new_result(like, shape, dtype)
    try:
        block = _blocks.take(size)
    except (OSError, OverflowError):
        empty_cache()
        return new_result(like, shape, dtype)  # Which succeeds now, or says what it needed.
    lease = memoryview(block)[:size]  # The storage holds it for as long as it lives.
    weakref.finalize(lease, _blocks.give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype).resize_(tuple(shape))


def new_gradients(
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    dtype: torch.dtype,
    allocate: Allocate = new_result,
) -> list[Tensor | None]:
    """Contiguous, uninitialised gradients for a kernel to fill, and None where none is needed."""
    return [
        allocate(tensor, tensor.shape, dtype) if need and tensor is not None else None
        for tensor, need in zip(inputs, needs, strict=True)
    ]


def empty_cache() -> None:
    """Returns to the system the CPU memory that the modules have kept for their next call."""
    _blocks.idle.clear()
    _blocks.peak = 0


def _can_recycle() -> bool:
    if sys.platform != "linux":
        return False
    import resource

    # Under `ulimit -v`, idle blocks would use up address space that nobody can take back.
    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


class _Blocks:
    """Mappings whose sizes are powers of two. A tensor touches only the part that it needs.

    There is no lock, since a tensor can die, and come here, in the middle of any other code.
    Instead each step on the two collections is atomic, and may find that another came first.
    """

    def __init__(self) -> None:
        self.idle: list[mmap.mmap] = []  # Oldest first.
        self.in_use: set[mmap.mmap] = set()
        self.peak = 0  # Of the bytes in use.

    def take(self, size: int) -> mmap.mmap:
        size = 1 << (size - 1).bit_length()
        block = self._take_idle(size) or self._map(size)
        self.in_use.add(block)
        return block

    def give_back(self, block: mmap.mmap) -> None:
        self.in_use.discard(block)
        with contextlib.suppress(OSError):  # If the system cannot be offered the pages, drop them.
            block.madvise(_MADV_FREE)
            self.idle.append(block)

    def _take_idle(self, size: int) -> mmap.mmap | None:
        for block in self.idle[::-1]:
            if len(block) == size:
                with contextlib.suppress(ValueError):
                    self.idle.remove(block)
                    return block
        return None

    def _map(self, size: int) -> mmap.mmap:
        """First drops the oldest idle blocks, until all together are at most twice the peak."""
        needed = size + sum(map(len, self.in_use.copy()))
        self.peak = max(self.peak, needed)
        while needed + sum(map(len, self.idle.copy())) > 2 * self.peak and self.idle:
            del self.idle[:1]
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Not every kernel has huge pages.
            block.madvise(_MADV_HUGEPAGE)
        return block


_blocks = _Blocks()
if sys.platform == "linux":
    # A child would hold on to its own copy of every idle page that its parent went on to use.
    os.register_at_fork(before=empty_cache)
