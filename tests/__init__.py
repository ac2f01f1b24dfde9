import os

import torch

# Triton reads this once, as it is imported. PyTorch's FLOP counter imports it, and unihead_ops
# imports that, so this must run before any test module or conftest.py.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
