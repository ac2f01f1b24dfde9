"""Measures the time and memory of a workload."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from unihead_ops._backends.memory import empty_cache

Step = Callable[[], object]

MIN_ROUNDS, MAX_ROUNDS = 3, 21
_BRIEF_SECONDS, _SPIN_SECONDS = 0.05, 0.008
_LARGER_THAN_L2 = 256 * 2**20


def median_seconds(
    steps: Mapping[str, Step], device: torch.device, budget: float
) -> dict[str, float]:
    """Times warmed-up steps in turn, so that a drifting clock rate treats them all alike.

    Each runs until it has used `budget` seconds, and at least MIN_ROUNDS times.
    """
    clock = _cuda_seconds if device.type == "cuda" else _cpu_seconds
    times: dict[str, list[float]] = {name: [] for name in steps}
    for finished in range(MAX_ROUNDS):
        for name, step in steps.items():
            if finished < MIN_ROUNDS or sum(times[name]) < budget:
                if device.type == "cpu" and min(times[name], default=1) < _BRIEF_SECONDS:
                    # The last contender's threads still spin, and this one's may be asleep.
                    time.sleep(_SPIN_SECONDS)
                    step()
                times[name].append(clock(step))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _cpu_seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _cuda_seconds(step: Step) -> float:
    """From an idle card with a cold cache, so the host's share of the work counts too."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(_LARGER_THAN_L2, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that the step adds at any moment, or None where that cannot be known.

    On the CPU this is resident memory, since kernels' scratch does not come from PyTorch.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        return None
    # Otherwise the step would reuse resident pages unseen.
    empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        return None
    before = _resident_high_water()
    step()
    return _resident_high_water() - before


def _resident_high_water() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
