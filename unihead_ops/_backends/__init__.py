"""Loads the kernels, decides whether they may run, and launches them."""

from unihead_ops._backends.libraries import Backend
from unihead_ops._backends.selection import Kernels, backend_for, exporting_to_onnx, use_backend

__all__ = ["Backend", "Kernels", "backend_for", "exporting_to_onnx", "use_backend"]
