"""What the shared tests need to know about an operator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.ops.compare import convert


@dataclass(frozen=True)
class Case:
    function: Callable
    reference: Callable
    # (batch, height, width) -> every keyword argument, on the CPU, with the features first.
    make: Callable
    # The arguments that stay in float32 beside half-precision features.
    precise: tuple[str, ...] = ()

    @property
    def name(self):
        return self.function.__name__

    def arguments(self, device="cpu", dtype=torch.float32, batch=2, height=5, width=7):
        return convert(self.make(batch, height, width), device, dtype, self.precise)
