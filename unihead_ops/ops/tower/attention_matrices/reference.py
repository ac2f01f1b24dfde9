"""The folded attention's algebra in plain eager PyTorch. call.py names the indices."""

from contextlib import nullcontext

import torch
from torch import Tensor

from unihead_ops._core.tensors import rounds_float32_products
from unihead_ops.ops.channel_attention.reference import NORM_FLOOR
from unihead_ops.ops.tower.attention_matrices.call import Call
from unihead_ops.ops.tower.fold_layers.call import CENTRE


def attention_matrices(call: Call) -> tuple[Tensor]:
    # The lengths are small differences of the Gram matrix's entries, so they need all of float32.
    # A compiled backward pass runs under the caller's autocast, which spares only float64.
    device, dtype = call.gram.device.type, call.gram.dtype
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    at_risk = rounds_float32_products(device) or (is_autocast and torch.compiler.is_compiling())
    with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
        if at_risk:
            call = Call._make([*[x.double() for x in call[:6]], call.normalize])
        return (_matrices(call, torch.finfo(dtype).eps).to(dtype),)


def _matrices(call: Call, eps: float) -> Tensor:
    channels, heads = call.bias.shape[1], call.temperature.shape[1]
    gram = call.gram.reshape(-1, 2, channels, 2, channels)
    keys, values = call.key_values.reshape(2, 2, 2, heads, -1, channels).unbind(2)
    # Until the scores, blocks are numbered by T, which spares reversing the Gram matrix.
    queries, keys = call.queries.flip(0), keys.flip(0)

    queries_gram = torch.einsum("Tic,nTcsd->nTisd", queries, gram)
    scores = torch.einsum("nThisd,Tshjd->nThisj", queries_gram.unflatten(2, (heads, -1)), keys)
    if call.normalize:
        within = gram.diagonal(dim1=1, dim2=3).movedim(-1, 1)  # (n, s, c, d)
        key_rows = keys.transpose(0, 1).flatten(1, 3)
        queries_within = queries_gram.diagonal(dim1=1, dim2=3).movedim(-1, 1)
        keys_within = torch.einsum("sic,nscd->nsid", key_rows, within)
        noise = eps * within.detach().diagonal(dim1=2, dim2=3).mean(-1, keepdim=True)
        of_queries = _inverse_lengths(queries, queries_within, noise).unflatten(2, (heads, -1))
        of_keys = _inverse_lengths(key_rows, keys_within, noise).unflatten(2, (2, heads, -1))
        of_keys = of_keys.permute(0, 2, 3, 1, 4)[:, :, :, None]
        scores = scores * of_queries[..., None, None] * of_keys
    logits = scores.flip(1).flatten(-2) * call.temperature[..., None, None]
    attention = logits.softmax(-1).view(scores.shape)

    mixed = torch.einsum("tohi,nthisj->ntohsj", call.project.unflatten(2, (heads, -1)), attention)
    matrices = torch.einsum("ntohsj,tshjc->ntosc", mixed, values)
    bias = call.bias[..., None, None] / (2 * channels * CENTRE)
    return (matrices + bias).reshape(call.gram.shape)


def _inverse_lengths(rows: Tensor, rows_gram: Tensor, gram_noise: Tensor) -> Tensor:
    """`1 / √(w G wᵀ)` for each row `w`, where no square counts as less than its rounding error."""
    rounding = gram_noise * rows.detach().square().sum(-1)
    return (rows_gram * rows).sum(-1).clamp(min=rounding + NORM_FLOOR**2).rsqrt()
