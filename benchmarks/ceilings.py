"""What this machine can do at best, measured with PyTorch's own libraries."""

import torch

from benchmarks.harness import Settings
from unihead_ops._measure import clocks


def measure_ceilings(settings: Settings) -> dict[str, float]:
    side, count = (8192, 2**30) if settings.on_gpu else (1024, 2**27)
    a, b = torch.randn(2, side, side, device=settings.device, dtype=settings.dtype)
    # On some processors oneDNN's convolution is twice as fast as the BLAS library's product.
    image, kernel = a.view(1, side // 32, 32, side).permute(0, 3, 1, 2), b[:, :, None, None]
    source, copy = torch.zeros(2, count, device=settings.device, dtype=torch.uint8)
    steps: dict[str, clocks.Step] = {
        "product": lambda: a @ b,
        "convolution": lambda: torch.conv2d(image, kernel),
        "copy": lambda: copy.copy_(source),
    }
    for step in steps.values():
        step()
    seconds = clocks.median_seconds(steps, settings.device, settings.budget)
    return {
        "flops_per_second": 2 * side**3 / min(seconds["product"], seconds["convolution"]),
        "bytes_per_second": 2 * count / seconds["copy"],
    }
