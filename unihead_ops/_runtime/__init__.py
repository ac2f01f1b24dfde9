"""Loads the compiled kernels, decides whether a call uses them, and launches them."""

from unihead_ops._runtime.backend import Backend
from unihead_ops._runtime.selection import (
    backend_for,
    constant_when_compiled,
    exporting_to_onnx,
    runs_fused,
    use_backend,
)

__all__ = [
    "Backend",
    "backend_for",
    "constant_when_compiled",
    "exporting_to_onnx",
    "runs_fused",
    "use_backend",
]
