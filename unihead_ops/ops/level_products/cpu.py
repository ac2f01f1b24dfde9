"""On a CPU, each image's level is a large enough product by itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unihead_ops.ops._buffers import new_buffer
from unihead_ops.ops._levels import level_tokens
from unihead_ops.ops._tensors import dense, wide_type
from unihead_ops.ops.linear.products import outer_products, project, row_chunks


def outer(left: Tensor, right: Tensor | None, sizes: list[int]) -> Tensor:
    width = left.shape[2]
    shape = len(left), len(sizes) // 2, width, width if right is None else right.shape[2]
    result = left.new_empty(shape, dtype=wide_type(left))
    for image, level, tokens in _segments(left, sizes):
        rows = left[image, tokens]
        _outer(rows, rows if right is None else right[image, tokens], result[image, level])
    return result


def linear(input: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    output = new_buffer(input, (*input.shape[:2], matrices.shape[2]))
    # A matrix of gradients can be too small for float16.
    real = torch.float32 if input.dtype == torch.float16 else input.dtype
    matrices = dense(matrices, real)
    for image, level, tokens in _segments(input, sizes):
        source, target = input[image, tokens], output[image, tokens]
        if real == input.dtype:
            project(source, matrices[image, level], out=target)
        else:
            target.copy_(project(source.to(real), matrices[image, level]))
    return output


def _segments(tokens: Tensor, sizes: list[int]) -> Iterator[tuple[int, int, slice]]:
    """Each image, each level, and that level's tokens."""
    for image in range(len(tokens)):
        first = 0
        for level, count in enumerate(level_tokens(sizes)):
            yield image, level, slice(first, first + count)
            first += count


def _outer(left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.dtype == out.dtype:
        outer_products(left, right, out=out)
        return
    out.zero_()
    for rows in row_chunks(left):
        wide = left[rows].to(out.dtype)
        out += outer_products(wide, wide if right is left else right[rows].to(out.dtype))
