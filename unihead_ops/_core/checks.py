"""Argument checks whose errors name the argument, what came, and what was expected."""

from collections.abc import Sequence

import torch
from torch import SymInt, Tensor

from unihead_ops._core.levels import level_tokens

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

# Float32 positions count pixels exactly up to this side, and a pixel's index is a 32-bit integer.
MAX_MAP_SIDE = 2**24
MAX_MAP_PIXELS = 2**30


def check_floats(**tensors: Tensor | None) -> None:
    """Each is None or a floating-point tensor on the device of the first, which is not None."""
    leader, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor is None and name != leader:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if tensor.dtype not in FLOAT_TYPES:
            raise TypeError(
                f"{name} has type {tensor.dtype}; expected float16, bfloat16, float32 or float64"
            )
        if first is not None and tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device}; expected {first.device}, as {leader} is"
            )


def check_given(**arguments: object) -> None:
    for name, argument in arguments.items():
        if argument is None:
            raise TypeError(f"{name} is a NoneType; expected a tensor")


def check_same_type(**tensors: Tensor | None) -> None:
    """Each is None or has the type of the first."""
    leader, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if first is not None and tensor is not None and tensor.dtype != first.dtype:
            raise TypeError(
                f"{name} has type {tensor.dtype}; expected {first.dtype}, as {leader} has"
            )


def check_shape(name: str, tensor: Tensor | None, expected: Sequence[int | str]) -> None:
    """`expected` has a size for each axis, or a name for an axis of any size."""
    if tensor is None:
        return
    fits = tensor.ndim == len(expected)
    for size, wanted in zip(tensor.shape, expected, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        wanted_shape = ", ".join(str(size) for size in expected)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected ({wanted_shape})")


def check_alike(name: str, tensor: Tensor | None, like: Tensor) -> None:
    if tensor is not None and tensor.shape != like.shape:
        check_shape(name, tensor, like.shape)


def check_not_empty(name: str, tensor: Tensor, from_axis: int = 0) -> None:
    if any(size == 0 for size in tensor.shape[from_axis:]):
        which = "no empty axis" + (f" from axis {from_axis} on" if from_axis else "")
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {which}")


def check_tokens(name: str, tokens: Tensor, sizes: list[int], *token_shape: int | str) -> None:
    """`tokens` holds a batch of pyramids of `sizes`, and each token has `token_shape`."""
    if not sizes or len(sizes) % 2 or any(size < 0 for size in sizes):
        raise ValueError(f"sizes is {sizes}; expected a height and a width for each level")
    check_shape(name, tokens, ("batch", sum(level_tokens(sizes)), *token_shape))


def check_map_size(name: str, height: int, width: int) -> None:
    # Under torch.export, a bound on a free size would have to be declared by the user.
    if torch.compiler.is_compiling() or isinstance(height, SymInt) or isinstance(width, SymInt):
        return
    if (
        min(height, width) < 1
        or max(height, width) > MAX_MAP_SIDE
        or height * width > MAX_MAP_PIXELS
    ):
        raise ValueError(
            f"{name} is {height}×{width}; expected sides of 1 to {MAX_MAP_SIDE:,}, "
            f"and at most {MAX_MAP_PIXELS:,} pixels"
        )
