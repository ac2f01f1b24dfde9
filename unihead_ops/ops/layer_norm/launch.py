"""Allocates the outputs and runs the kernels, which see every tensor as `(rows, channels)`."""

from torch import Tensor

from unihead_ops.ops._buffers import new_buffer
from unihead_ops.ops._kernels import run_kernel
from unihead_ops.ops._tensors import wide_type


def forward(
    input: Tensor, branch: Tensor | None, eps: float, centre: float, with_total: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, which is empty unless `with_total`, its norm, and each row's inverse deviation."""
    total = new_buffer(input, input.shape if with_total else (0,))
    normal = new_buffer(input, input.shape)
    inverse_deviation = input.new_empty(input.shape[0], dtype=wide_type(input))
    run_kernel(
        "layer_norm",
        "forward",
        tokens={"input": input, "branch": branch},
        tables={},
        outputs={
            "total": total if with_total else None,
            "normal": normal,
            "inverse_deviation": inverse_deviation,
        },
        eps=eps,
        centre=centre,
    )
    return total, normal, inverse_deviation


def backward(
    grad_total: Tensor | None,
    grad_normal: Tensor,
    normal: Tensor,
    inverse_deviation: Tensor,
    centre: float,
) -> Tensor:
    grad_input = new_buffer(normal, normal.shape)
    run_kernel(
        "layer_norm",
        "backward",
        tokens={"normal": normal, "grad_total": grad_total, "grad_normal": grad_normal},
        tables={"inverse_deviation": inverse_deviation},
        outputs={"grad_input": grad_input},
        centre=centre,
    )
    return grad_input
