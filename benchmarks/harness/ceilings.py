"""What this machine can do at best, measured with PyTorch's own libraries."""

import torch

from benchmarks.harness import Settings
from unihead_ops._measure import clocks


def measure_ceilings(settings: Settings) -> dict[str, float]:
    side, count = (8192, 2**30) if settings.on_gpu else (1024, 2**27)
    a, b = torch.randn(2, side, side, device=settings.device, dtype=settings.dtype)
    # On some processors oneDNN's convolution is twice as fast as the BLAS library's product.
    channels = side // 4
    image = a.view(1, 64, side // 16, channels).permute(0, 3, 1, 2)
    kernel = b.flatten()[: 9 * channels**2].view(channels, 3, 3, channels).permute(0, 3, 1, 2)
    source, copy = torch.zeros(2, count, device=settings.device, dtype=torch.uint8)
    steps: dict[str, clocks.Step] = {
        "product": lambda: a @ b,
        "convolution": lambda: torch.conv2d(image, kernel, padding=1),
        "copy": lambda: copy.copy_(source),
    }
    for step in steps.values():
        step()
    seconds = clocks.median_seconds(steps, settings.device, settings.budget)
    return {
        "flops_per_second": max(
            2 * side**3 / seconds["product"],
            2 * image.numel() * kernel[0].numel() / seconds["convolution"],
        ),
        "bytes_per_second": 2 * count / seconds["copy"],
    }
