"""On a CPU, each image's level is a large enough multiplication by itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.levels import level_tokens
from unihead_ops._core.passes import new_empty
from unihead_ops._core.tensors import dense
from unihead_ops.ops.tower.level_matmul.call import (
    LinearCall,
    OuterCall,
    linear_outputs,
    outer_outputs,
)
from unihead_ops.ops.tower.linear.matmul import outer_products, project, row_chunks


def outer(backend: Backend, call: OuterCall) -> Tensor:
    left, right, sizes = call
    result = outer_outputs(call, new_empty)
    for image, level, tokens in _segments(left, sizes):
        rows = left[image, tokens]
        _outer(rows, rows if right is None else right[image, tokens], result[image, level])
    return result


def linear(backend: Backend, call: LinearCall) -> Tensor:
    input, matrices, sizes = call
    output = linear_outputs(call, new_buffer)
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
