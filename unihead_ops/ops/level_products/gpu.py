"""On a GPU, these are channel attention's two products, with one wide head."""

from torch import Tensor

from unihead_ops.ops.channel_attention.gpu import apply_matrices, level_grams


def outer(left: Tensor, right: Tensor | None, sizes: list[int]) -> Tensor:
    right = left if right is None else right
    return level_grams(left[:, :, None], right[:, :, None], sizes).squeeze(2)


def linear(input: Tensor, matrices: Tensor, sizes: list[int]) -> Tensor:
    return apply_matrices(input[:, :, None], matrices[:, :, None], sizes).squeeze(2)
