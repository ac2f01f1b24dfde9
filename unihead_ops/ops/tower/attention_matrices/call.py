"""The arguments of the folded attention's algebra, their checks, and the results' shapes.

docs/architecture.md derives it. Tensors are named by these indices:

    n  an image's level
    t  a block, by its own stream. T is the other stream, which gives the block's queries.
    s  the stream that is read
    h  a head
    i  one of a head's queries, or outputs
    j  one of the keys, or values, that a stream gives a head
    c, d, o  channels
"""

from typing import NamedTuple

from torch import Tensor

from unihead_ops._core.checks import (
    check_floats,
    check_given,
    check_not_empty,
    check_same_type,
    check_shape,
)
from unihead_ops._core.passes import Allocate


class Call(NamedTuple):
    gram: Tensor  # (n, s c, s d), symmetric
    queries: Tensor  # (t, h i, c)
    key_values: Tensor  # (t s, key or value · h j, c)
    temperature: Tensor  # (t, h)
    project: Tensor  # (t, o, h i)
    bias: Tensor  # (t, o)
    normalize: bool


class Kept(NamedTuple):
    """For the backward pass."""

    queries_gram: Tensor  # (n, t, h i, s d): the queries' weights times the Gram matrix.
    keys_gram: Tensor  # (n, t, s h j, d): likewise, within a key's own stream.
    lengths: Tensor  # (n, 2, 4C): 1/√x, then its logarithm's derivative, for queries and keys.
    scores: Tensor  # (n, t, h i, s j), before the lengths divide them.
    attention: Tensor  # (n, t, h i, s j)
    mixed: Tensor  # (n, t, o, s h j): the projection times the attention.


class BackwardCall(NamedTuple):
    grad_matrices: Tensor
    gram: Tensor
    queries: Tensor
    key_values: Tensor
    temperature: Tensor
    project: Tensor
    bias: Tensor
    normalize: bool
    queries_gram: Tensor
    keys_gram: Tensor
    lengths: Tensor
    scores: Tensor
    attention: Tensor
    mixed: Tensor
    needs: list[bool]


def outputs(
    call: Call, allocate: Allocate
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The matrices, `(n, t o, s c)`, and then what is `Kept`."""
    gram, channels = call.gram, call.bias.shape[1]
    count, head_size = gram.shape[0], channels // call.temperature.shape[1]
    return (
        allocate(gram, gram.shape),
        allocate(gram, (count, 2, channels, 2 * channels)),
        allocate(gram, (count, 2, channels, channels)),
        allocate(gram, (count, 2, 4 * channels)),
        allocate(gram, (count, 2, channels, head_size)),
        allocate(gram, (count, 2, channels, head_size)),
        allocate(gram, (count, 2, channels, channels)),
    )


def check(call: Call) -> None:
    tensors = {name: getattr(call, name) for name in Call._fields[:6]}
    check_given(**tensors)
    check_floats(**tensors)
    check_same_type(**tensors)
    check_shape("bias", call.bias, (2, "channels"))
    check_shape("temperature", call.temperature, (2, "heads"))
    check_not_empty("bias", call.bias)
    check_not_empty("temperature", call.temperature)
    channels, heads = call.bias.shape[1], call.temperature.shape[1]
    check_shape("gram", call.gram, ("levels of all images", 2 * channels, 2 * channels))
    check_shape("queries", call.queries, (2, channels, channels))
    check_shape("key_values", call.key_values, (4, channels, channels))
    check_shape("project", call.project, (2, channels, channels))
    if channels % (2 * heads):
        raise ValueError(f"there are {channels} channels; expected a multiple of {2 * heads}")
