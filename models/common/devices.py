"""Choosing the device, and how many processes load images for it."""

import os

import torch

from unihead_models.errors import UserError


def choose_device(name: str) -> torch.device:
    """Turn "auto", "cpu", "cuda" or "mps" into a device that exists."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and not torch.get_device_module(name).is_available():
        raise UserError(f"PyTorch finds no {name} device on this machine.")
    return torch.device(name)


def default_workers(device: torch.device, processes: int = 1) -> int:
    """Return a count of loader workers for each of this machine's `processes`."""
    if device.type == "cpu":
        # The model's threads want every core, and stall together when a worker displaces one.
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(6, (cores or 1) // processes - 1))
