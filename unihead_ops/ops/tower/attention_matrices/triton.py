"""The folded attention's algebra as a few Triton launches. call.py names the indices.

In `key_values`, the axis at 0 is the keys, and at 1 the values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.triton import block_size, ceil_div, launch, opaque
from unihead_ops._core.passes import new_empty
from unihead_ops.ops.tower.attention_matrices.call import BackwardCall, Call, Kept, outputs
from unihead_ops.ops.tower.attention_matrices.kernels import softmax as kernels
from unihead_ops.ops.tower.attention_matrices.kernels.einsum import einsum
from unihead_ops.ops.tower.fold_layers.call import CENTRE

_TILE_VALUES = 2048


def forward(backend: Backend, call: Call) -> tuple[Tensor, ...]:
    gram, queries, key_values, temperature, project, bias = [x.contiguous() for x in call[:6]]
    matrices, *rest = outputs(call, new_empty)
    kept, multiply, shape = Kept(*rest), _einsum_for(call), _Shape(call)

    multiply("thic,nTcsd->nthisd", queries, gram, kept.queries_gram)
    multiply("nthisd,ts0hjd->nthisj", kept.queries_gram, key_values, kept.scores)
    if call.normalize:
        multiply("ts0hjc,nscsd->ntshjd", key_values, gram, kept.keys_gram)
        shape.over_weight_rows(
            kernels.folded_lengths,
            len(gram),
            gram=gram,
            queries=queries,
            key_values=key_values,
            queries_gram=kept.queries_gram,
            keys_gram=kept.keys_gram,
            lengths=kept.lengths,
        )
    shape.over_heads(
        kernels.folded_softmax,
        whole_heads=False,
        scores=kept.scores,
        lengths=kept.lengths if call.normalize else None,
        temperature=temperature,
        attention=kept.attention,
    )
    multiply("tohi,nthisj->ntoshj", project, kept.attention, kept.mixed)
    multiply("ntoshj,ts1hjc+to->ntosc", kept.mixed, key_values, matrices, bias, shape.bias_share)
    return matrices, *kept


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    grad, *inputs = [x.contiguous() for x in call[:6]]
    gram, queries, key_values, temperature, project = inputs
    kept = Kept(*[x.contiguous() for x in call[8:14]])
    of_gram, of_queries, of_key_values, of_project = map(
        torch.empty_like, (gram, queries, key_values, project)
    )
    of = Kept(*map(torch.empty_like, kept))  # Half of `of.lengths` holds the pulls.
    multiply, shape, count = _einsum_for(call), _Shape(call), len(gram)

    multiply("ntosc,ts1hjc->ntoshj", grad, key_values, of.mixed)
    multiply("ntoshj,ntosc->ts1hjc", kept.mixed, grad, of_key_values)
    multiply("tohi,ntoshj->nthisj", project, of.mixed, of.attention)
    multiply("ntoshj,nthisj->tohi", of.mixed, kept.attention, of_project)
    temperature_shares = gram.new_empty(count, *temperature.shape)
    shape.over_heads(
        kernels.folded_softmax_backward,
        whole_heads=True,
        scores=kept.scores,
        lengths=kept.lengths if call.normalize else None,
        temperature=temperature,
        attention=kept.attention,
        grad_attention=of.attention,
        grad_scores=of.scores,
        pulls=of.lengths,
        temperature_shares=temperature_shares,
    )
    multiply("nthisj,ts0hjd->nthisd", of.scores, key_values, of.queries_gram)
    if call.normalize:
        shape.over_weight_rows(
            kernels.folded_pulls,
            1,
            queries=queries,
            key_values=key_values,
            queries_gram=kept.queries_gram,
            keys_gram=kept.keys_gram,
            pulls=of.lengths,
            grad_queries_gram=of.queries_gram,
            grad_keys_gram=of.keys_gram,
            grad_queries=of_queries,
            grad_key_values=of_key_values,
            count=opaque(count),
        )
    into = "+=" if call.normalize else "->"
    multiply(f"nthisj,nthisd{into}ts0hjd", of.scores, kept.queries_gram, of_key_values)
    multiply(f"nthisd,nTcsd{into}thic", of.queries_gram, gram, of_queries)
    multiply("thic,nthisd->nTcsd", queries, of.queries_gram, of_gram)
    if call.normalize:
        multiply("ts0hjc,ntshjd+=nscsd", key_values, of.keys_gram, of_gram)

    of_bias = grad.view(count, *call.bias.shape, -1).sum((0, 3)).mul_(shape.bias_share)
    gradients = of_gram, of_queries, of_key_values, temperature_shares.sum(0), of_project, of_bias
    return [gradient for gradient, need in zip(gradients, call.needs, strict=True) if need]


def _einsum_for(call: Call | BackwardCall) -> Callable[..., Tensor]:
    channels, heads = call.bias.shape[1], call.temperature.shape[1]
    size = channels // heads
    sizes = ("t", 2), ("s", 2), ("h", heads), ("i", size), ("j", size // 2)
    return partial(
        einsum, (*sizes, ("c", channels), ("d", channels), ("o", channels)), len(call.gram)
    )


class _Shape:
    """Launches the kernels of kernels/softmax.py."""

    def __init__(self, call: Call | BackwardCall) -> None:
        self.channels, self.heads = call.bias.shape[1], call.temperature.shape[1]
        self.count, self.device = len(call.gram), call.gram.device
        self.bias_share = 1 / (2 * self.channels * CENTRE)

    def over_weight_rows(self, kernel: Any, repeats: int, **arguments: Any) -> None:
        tile = self._tile(self.channels)
        programs = repeats * 2 * ceil_div(2 * self.channels, tile["ROWS"])
        launch(kernel, programs, self.device, **arguments, **tile)

    def over_heads(self, kernel: Any, whole_heads: bool, **arguments: Any) -> None:
        size = self.channels // self.heads
        tile = self._tile(size)
        programs = (
            self.count * 2 * self.heads * (1 if whole_heads else ceil_div(size, tile["ROWS"]))
        )
        launch(kernel, programs, self.device, **arguments, **tile, HEADS=self.heads)

    def _tile(self, row_length: int) -> dict[str, int]:
        width = block_size(row_length)
        return {"C": self.channels, "ROWS": max(_TILE_VALUES // width, 1), "WIDTH": width}
