"""Dual-axial attention in plain eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unihead_ops._core.levels import level_shapes, level_tokens
from unihead_ops.ops.dual_axial_attention.call import Call

CAB_TAPS = 9


def dual_axial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    stripe: int = 1,
    cab_weight: Tensor | None = None,
    cab_bias: Tensor | None = None,
) -> Tensor:
    """The eager form of `unihead_ops.dual_axial_attention`."""
    if scale is None:
        scale = q.shape[-1] ** -0.5
    q_columns, q_rows = q.unbind(3)
    k_columns, k_rows = k.unbind(3)
    transposed = (x.transpose(1, 2) for x in (q_columns, k_columns, v))
    columns = _row_attention(*transposed, scale=scale, stripe=stripe).transpose(1, 2)
    rows = _row_attention(q_rows, k_rows, v, scale=scale, stripe=stripe)
    out = torch.stack([columns, rows], dim=3)
    if cab_weight is None:
        return out
    return out + _cross_axis_aggregation(v, cab_weight, cab_bias).view(out.shape)


def on_levels(call: Call) -> tuple[Tensor]:
    """The operator's reference, over all of a pyramid's levels."""
    q, k, v, cab_weight, cab_bias, sizes, scale, stripe = call
    features = split_projection(q) if k is None or v is None else (q, k, v)
    levels = zip(*[x.split(level_tokens(sizes), dim=1) for x in features], strict=True)
    outputs = [
        dual_axial_attention(
            *[x.unflatten(1, shape) for x in level],
            scale=scale,
            stripe=stripe,
            cab_weight=cab_weight,
            cab_bias=cab_bias,
        ).flatten(1, 2)
        for level, shape in zip(levels, level_shapes(sizes), strict=True)
    ]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1),)


def split_projection(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """View `(…, 5, heads, D)` as q, k and v.

    The five are column queries, column keys, row queries, row keys and values.
    """
    qk, v = qkv.split([4, 1], dim=-3)
    q, k = qk.unflatten(-3, (2, 2)).unbind(-3)
    return q, k, v.squeeze(-3)


def _row_attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float, stripe: int) -> Tensor:
    """Attention within each group of `stripe` rows of `(B, H, W, heads, D)` tensors."""
    height = q.shape[1]
    if stripe > 1 and isinstance(height, torch.SymInt):
        # An exported graph cannot ask whether the last group is short, so it pads and masks.
        rows = (height + stripe - 1) // stripe * stripe
        row = torch.arange(rows, device=q.device)
        padded = [x.index_select(1, row.clamp(max=height - 1)) for x in (q, k, v)]
        absent = (row >= height)[:, None].expand(-1, q.shape[2])
        absent = absent.reshape(rows // stripe, 1, 1, stripe * q.shape[2])
        return _group_attention(*padded, scale, stripe, absent).index_select(
            1, torch.arange(height, device=q.device)
        )
    if leftover := height % stripe:
        last = _row_attention(*(x[:, -leftover:] for x in (q, k, v)), scale=scale, stripe=leftover)
        rest = _row_attention(*(x[:, :-leftover] for x in (q, k, v)), scale=scale, stripe=stripe)
        return torch.cat([rest, last], dim=1)
    return _group_attention(q, k, v, scale, stripe, None)


def _group_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, stripe: int, absent_keys: Tensor | None
) -> Tensor:
    batch, height, width, heads, head_size = q.shape
    grouped = (batch, height // stripe, stripe * width, heads, head_size)
    queries, keys, values = (x.reshape(grouped).transpose(2, 3) for x in (q, k, v))
    scores = (queries * scale) @ keys.transpose(-1, -2)
    if absent_keys is not None:
        scores = scores.masked_fill(absent_keys, -torch.inf)
    return (scores.softmax(dim=-1) @ values).transpose(2, 3).reshape(q.shape)


def _cross_axis_aggregation(v: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Both axes' depthwise convolutions of `v`, as `(B, H, W, 2, heads·D)`."""
    image = v.flatten(3).permute(0, 3, 1, 2)
    maps = [
        F.conv2d(
            image,
            weight[axis, :, None].to(v.dtype),
            None if bias is None else bias[axis].to(v.dtype),
            padding=1,
            groups=image.shape[1],
        ).permute(0, 2, 3, 1)
        for axis in range(2)
    ]
    return torch.stack(maps, dim=3)
