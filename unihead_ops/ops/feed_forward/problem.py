"""What the two ways of running the block have in common. Tokens are `(rows, streams, channels)`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from unihead_ops.ops._tensors import wide_type


class Layers(NamedTuple):
    expand: Tensor  # (streams, hidden, channels)
    expand_bias: Tensor
    reduce: Tensor  # (streams, channels, hidden)
    reduce_bias: Tensor


class Kept(NamedTuple):
    """For the backward pass, which works out the GELU again as it goes back through it."""

    normal: Tensor
    inverse_deviation: Tensor  # (rows, streams)
    expanded: Tensor  # (streams, rows, hidden), before the bias


def new_kept(
    input: Tensor, expand: Tensor, rows: int, allocate: Callable[..., Tensor] = Tensor.new_empty
) -> Kept:
    streams, hidden, channels = expand.shape
    return Kept(
        allocate(input, (rows, streams, channels)),
        allocate(input, (rows, streams), dtype=wide_type(input)),
        allocate(input, (streams, rows, hidden)),
    )
