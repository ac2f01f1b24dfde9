"""Runs as each Python process on the null GPU starts, its children included."""

import importlib.util
import os
import sys


class RelinkedKernels:
    """Finds the copy of our CUDA module that calls the null GPU."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "unihead_ops._kernels.cuda.kernels":
            return None
        return importlib.util.spec_from_file_location(name, os.environ["NULL_GPU_KERNELS"])


sys.meta_path.insert(0, RelinkedKernels)

if os.environ["NULL_GPU_VALUES"]:
    from tests.null_gpu.shadow import shadowed

    values = shadowed()
    values.__enter__()
