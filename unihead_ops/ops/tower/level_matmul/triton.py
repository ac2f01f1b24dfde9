"""On a GPU, these are channel attention's two multiplications, with one wide head."""

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops.ops.channel_attention.triton import apply_matrices, level_grams
from unihead_ops.ops.tower.level_matmul.call import LinearCall, OuterCall


def outer(backend: Backend, call: OuterCall) -> Tensor:
    left = call.left.unsqueeze(2)
    right = left if call.right is None else call.right.unsqueeze(2)
    return level_grams(left, right, call.sizes).squeeze_(2)


def linear(backend: Backend, call: LinearCall) -> Tensor:
    return apply_matrices(call.input.unsqueeze(2), call.matrices.unsqueeze(2), call.sizes).squeeze_(
        2
    )
