"""Reads what a process has asked of its null GPU."""

import ctypes
import functools
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)  # By kernel. Memsets and copies count.
    transfers: Counter[str] = field(default_factory=Counter)  # Between the host and the card.
    waits: Counter[str] = field(default_factory=Counter)
    uncaptured: Counter[str] = field(default_factory=Counter)  # Launches that a capture misses.


def is_null_gpu() -> bool:
    return "NULL_GPU_CAPABILITY" in os.environ


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.null_gpu_take_counts.restype = ctypes.c_char_p
    return loaded


@contextmanager
def counting() -> Iterator[Counts]:
    """Yields the Counts of the block, which are filled in as it ends."""
    counts = Counts()
    library().null_gpu_take_counts()
    yield counts
    for line in library().null_gpu_take_counts().decode().splitlines():
        kind, name, count = line.split("\t")
        getattr(counts, kind)[name] = int(count)
