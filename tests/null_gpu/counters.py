"""Reads what a process has asked of its null GPU."""

import ctypes
import functools
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # By kernel. Memsets and copies count.
    transfers: Counter = field(default_factory=Counter)  # Between the host and the card.
    waits: Counter = field(default_factory=Counter)
    uncaptured: Counter = field(default_factory=Counter)  # Launches beside a capture's stream.


@functools.cache
def library():
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.null_gpu_take_counts.restype = ctypes.c_char_p
    return loaded


@contextmanager
def counting():
    """Yields the Counts of the block, which are filled in as it ends."""
    counts = Counts()
    library().null_gpu_take_counts()
    yield counts
    for line in library().null_gpu_take_counts().decode().splitlines():
        kind, name, count = line.split("\t")
        getattr(counts, kind)[name] = int(count)
