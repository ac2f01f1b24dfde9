"""Lets `torch.onnx.export` take a program from `torch.export`, which holds our custom operators.

Given a module, the exporter never meets them, since `runs_fused` is false while it traces. Given a
program, it traces that once more to decompose it, and there each operator gives way to its form
below. Results that only a backward pass reads are left empty.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from unihead_ops._runtime import use_backend
from unihead_ops.ops._levels import level_shapes, to_levels, to_tokens
from unihead_ops.ops.channel_attention import reference as channel_attention
from unihead_ops.ops.deform_attn import deform_attn_samples
from unihead_ops.ops.deform_conv import onnx as deform_conv
from unihead_ops.ops.deform_conv.geometry import output_sizes
from unihead_ops.ops.depthwise.reference import depthwise
from unihead_ops.ops.dual_axial_attention import reference as dual_axial_attention
from unihead_ops.ops.feed_forward.reference import feed_forward
from unihead_ops.ops.layer_norm.reference import add_layer_norm
from unihead_ops.ops.level_products.reference import level_gram, level_linear


def _deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *rest: Any,
) -> Tensor:
    sizes, stride, padding, dilation, channels_first = rest
    out_sizes = output_sizes(sizes, weight.shape[2:], stride, padding, dilation)
    offsets = to_levels(offset, out_sizes)
    masks = [None] * len(offsets) if mask is None else to_levels(mask, out_sizes)
    levels = [
        deform_conv.deform_conv2d(x, shifts, weight, bias, stride, padding, dilation, gains)
        for x, shifts, gains in zip(to_levels(input, sizes), offsets, masks, strict=True)
    ]
    return to_tokens(levels) if channels_first else to_tokens(levels).contiguous()


def _deform_attn(value: Tensor, locations: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    reference, shapes, _starts, sizes, points = rest
    shapes = level_shapes(sizes) if shapes is None else shapes
    return deform_attn_samples(value, shapes, locations, weights, points, reference)


def _dual_axial_attention(q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> Tensor:
    cab_weight, cab_bias, sizes, scale, stripe = rest
    # Without k and v, q is the whole projection.
    if k is not None and v is not None:
        q = torch.cat([torch.stack([q, k], dim=3).flatten(2, 3), v[:, :, None]], dim=2)
    return dual_axial_attention.dual_axial_attention_levels(
        q, sizes, scale=scale, stripe=stripe, cab_weight=cab_weight, cab_bias=cab_bias
    )


def _channel_attention(*arguments: Any) -> Tensor:
    return channel_attention.channel_attention_levels(*arguments[:-1], normalize=arguments[-1])


def _layer_norm(input: Tensor, branch: Tensor | None, eps: float, centre: float, *_: Any) -> Any:
    return add_layer_norm(input, branch, eps=eps, centre=centre)


# For each forward operator, a function of the same arguments.
FORMS: dict[str, Callable[..., Any]] = {
    "deform_conv": _deform_conv,
    "deform_attn": _deform_attn,
    "dual_axial_attention": _dual_axial_attention,
    "channel_attention": _channel_attention,
    "depthwise": depthwise,
    "feed_forward": lambda *arguments: feed_forward(*arguments[:-1]),
    "layer_norm": _layer_norm,
    "level_linear": level_linear,
    "level_outer": lambda tokens, _same, sizes: level_gram(tokens, sizes),
    "linear": F.linear,
}


def _dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode, use_backend("eager"):
        results = FORMS[op.name().removeprefix("unihead_ops::")](*args, **kwargs)
        if len(op._schema.returns) == 1:
            return results
        results = results if isinstance(results, tuple) else (results,)
        return *results, *[args[0].new_empty(0)] * (len(op._schema.returns) - len(results))


# A registered decomposition would be simpler, but would also displace the fake kernels.
for _name in FORMS:
    torch.library.register_torch_dispatch(f"unihead_ops::{_name}", FunctionalTensorMode, _dispatch)
