"""The tower's large matrix products, between rows of tokens and small matrices.

They go to PyTorch's libraries. On x86, `torch.mm` in float32 is MKL's, which on AMD processors has
under half the speed of the same product as a oneDNN 1×1 convolution, so that is how it is asked
for. A CPU also takes the rows in chunks, whose intermediate results stay in its cache.
"""

from typing import Any

import torch
from torch import Tensor

from unihead_ops.ops._tensors import wide_type

CHUNK_ROWS = 2048

# oneDNN generates code for each new shape, which a small product would not repay.
_CONVOLVES_FROM_ROWS = 128
# With one thread, PyTorch gives a 1×1 convolution's gradients to oneDNN only from this batch size.
_GRADIENT_BATCH = 16
_POINTWISE: dict[str, Any] = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
_HAS_X86_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)


def row_chunks(rows: Tensor) -> list[slice]:
    """The runs of `rows` to take at a time. There is at least one."""
    if not rows.is_cpu:
        return [slice(None)]
    return [slice(first, first + CHUNK_ROWS) for first in range(0, len(rows) or 1, CHUNK_ROWS)]


def transposed(weight: Tensor) -> Tensor:
    """The last two axes swapped, in the layout that spares `project` a copy for every chunk."""
    return weight.mT.contiguous() if weight.is_cpu else weight.mT


def project(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`rows @ weight.T + bias`, for `(N, K)` rows and an `(M, K)` weight."""
    if _convolves(rows):
        kernel = _as_images(weight, len(weight))
        image = torch.mkldnn_convolution(_as_images(rows, 1), kernel, bias, **_POINTWISE)
        result = image.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
        return result if out is None else out.copy_(result)
    if out is None:
        out = rows.new_empty(len(rows), len(weight))
    if bias is None:
        return torch.mm(rows, weight.T, out=out)
    return torch.addmm(bias, rows, weight.T, out=out)


def add_outer_products(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left.T @ right`. Pass None for the first chunk, and the result for the next."""
    whole = len(left) // _GRADIENT_BATCH * _GRADIENT_BATCH if _convolves(left) else 0
    matrix = left.new_empty(left.shape[1], right.shape[1])
    if whole:
        _, gradient, _ = torch.ops.aten.convolution_backward(
            _as_images(left[:whole], _GRADIENT_BATCH),
            _as_images(right[:whole], _GRADIENT_BATCH),
            _as_images(matrix, len(matrix)),  # Only its shape is read.
            bias_sizes=None,
            transposed=False,
            output_padding=(0, 0),
            output_mask=(False, True, False),
            **_POINTWISE,
        )
        product = gradient.flatten(1).addmm_(left[whole:].T, right[whole:])
    else:
        product = torch.mm(left.T, right, out=matrix)
    return product if total is None else total.to(wide_type(total)).add_(product)


def _convolves(rows: Tensor) -> bool:
    return (
        rows.is_cpu
        and rows.dtype == torch.float32
        and len(rows) >= _CONVOLVES_FROM_ROWS
        and _HAS_X86_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
    )


def _as_images(rows: Tensor, batch: int) -> Tensor:
    """`(N, K)` as channels-last images one pixel high, or with `batch` N as 1×1 kernels."""
    return rows.contiguous().view(batch, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)
