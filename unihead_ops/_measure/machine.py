"""Describes the hardware, the software and the build."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch

from unihead_ops._backends.libraries import CUDA, INSTRUCTION_SETS, built_library, cpu_backends


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "instruction_set": cpu_backends()[0].name,
        "built": [target for target in (*INSTRUCTION_SETS, CUDA.name) if built_library(target)],
        "versions": {
            "python": platform.python_version(),
            **versions("unihead-ops", "torch", "triton"),
        },
    }


def versions(*distributions: str) -> dict[str, str]:
    """Of those that are installed."""
    found = {
        name: next(iter(importlib.metadata.distributions(name=name)), None)
        for name in distributions
    }
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()
