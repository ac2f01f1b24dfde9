"""Fails unless the CUDA and Triton kernels can run here, so that nothing times eager as ours."""

import sys

import torch

from unihead_ops._backends.libraries import why_unavailable

if __name__ == "__main__":
    card = torch.device("cuda:0")
    sys.exit(why_unavailable(card, "cuda") or why_unavailable(card, "triton"))
