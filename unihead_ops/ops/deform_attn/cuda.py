"""Prepares the tensors for the CUDA kernels, and launches them."""
