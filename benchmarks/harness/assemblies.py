"""The ways to run one model: on our kernels, on the eager operators, or on a peer's operator."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.harness import peers
from unihead_ops import use_backend

Assembly = Callable[[], AbstractContextManager[Any]]


def ours() -> Assembly:
    return functools.partial(use_backend, "fused")


def eager() -> Assembly:
    return functools.partial(use_backend, "eager")


def with_convolution(load: peers.Loader) -> Assembly:
    peer = load()

    def convolve(
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any,
        padding: Any,
        dilation: Any,
        mask: Tensor,
    ) -> Tensor:
        window = {"stride": stride, "padding": padding, "dilation": dilation}
        return peer(input=input, offset=offset, weight=weight, bias=bias, mask=mask, **window)

    return functools.partial(_eager_except, "unihead_ops.nn.deform_conv.deform_conv2d", convolve)


def with_attention(load: peers.Loader, table_on_device: bool = True) -> Assembly:
    peer = load()

    @functools.cache
    def table(shapes: tuple[tuple[int, ...], ...], device: torch.device) -> tuple[Tensor, Tensor]:
        sizes = torch.tensor(shapes, device=device)
        return sizes, sizes.prod(1).cumsum(0) - sizes.prod(1)

    def attend(
        value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, points: Sequence[int]
    ) -> Tensor:
        levels = (
            table(tuple(map(tuple, shapes)), value.device) if table_on_device else (shapes, None)
        )
        samples = (t.unflatten(3, (len(points), -1)).to(value.dtype) for t in (locations, weights))
        return peer(value, *levels, *samples)

    return functools.partial(_eager_except, "unihead_ops.ops.deform_attn.op.attend", attend)


@contextlib.contextmanager
def _eager_except(target: str, replacement: Callable[..., Tensor]) -> Iterator[None]:
    with use_backend("eager"), mock.patch(target, replacement):
        yield


def convolution_peers() -> dict[str, Callable[[], Assembly]]:
    return {
        f"eager + {name}": functools.partial(with_convolution, load)
        for name, load in peers.CONVOLUTIONS.items()
    }


def attention_peers() -> dict[str, Callable[[], Assembly]]:
    kernels = {
        f"eager + {name}": functools.partial(with_attention, load)
        for name, load in peers.ATTENTION_KERNELS.items()
    }
    usual = functools.partial(with_attention, lambda: peers.grid_sample_attention, False)
    return {"eager + grid_sample": usual, **kernels}
