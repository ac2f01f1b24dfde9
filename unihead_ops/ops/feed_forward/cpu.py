"""The block as one kernel, where the products are our own."""

import torch
from torch import Tensor

from unihead_ops._runtime import backend_for
from unihead_ops.ops._buffers import new_buffer
from unihead_ops.ops._tensors import dense
from unihead_ops.ops.feed_forward.problem import Kept, Layers, new_kept

_PART_FROM_ROWS = 96  # Fewer would not repay a thread's own copy of the weights' gradients.


def forward(
    input: Tensor, branch: Tensor, layers: Layers, eps: float, keep: bool
) -> tuple[Tensor, Kept | None]:
    output = new_buffer(input, input.shape)
    kept = new_kept(input, layers.expand, len(input), new_buffer) if keep else None
    backend_for(input).launch(
        "feed_forward_block",
        input=input.contiguous(),
        branch=branch.contiguous(),
        output=output,
        eps=eps,
        **_fields(layers),
        **(kept._asdict() if kept else dict.fromkeys(Kept._fields)),
    )
    return output, kept


def backward(
    grad_output: Tensor, kept: Kept, layers: Layers, needs: list[bool]
) -> list[Tensor | None]:
    """The gradients of the input and of `layers`. One that `needs` does not ask for may be None."""
    parts = min(torch.get_num_threads(), -(-len(grad_output) // _PART_FROM_ROWS))
    grad_input = new_buffer(grad_output, grad_output.shape) if needs[0] else None
    shares = {
        f"grad_{name}": new_buffer(x, (parts, *x.shape), grad_output.dtype)
        if need or name.endswith("bias")
        else None
        for name, x, need in zip(Layers._fields, layers, needs[1:], strict=True)
    }
    backend_for(grad_output).launch(
        "feed_forward_block_backward",
        grad_output=grad_output.contiguous(),
        grad_input=grad_input,
        eps=0.0,
        **shares,
        **_fields(layers),
        **{name: x.contiguous() for name, x in kept._asdict().items()},
    )
    return [grad_input, *(None if x is None else x.sum(0) for x in shares.values())]


def _fields(layers: Layers) -> dict[str, Tensor]:
    real = layers.expand.dtype
    return layers._replace(
        expand_bias=dense(layers.expand_bias, real), reduce_bias=dense(layers.reduce_bias, real)
    )._asdict()
