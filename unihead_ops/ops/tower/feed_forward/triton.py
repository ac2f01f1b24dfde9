"""The block as a norm, two of cuBLAS's batched multiplications, and `GELU(expanded + bias)`.

The activation's program takes 64 × 64 values of one stream of contiguous `(streams, rows, hidden)`
tensors. The backward pass gives the GELU again, and the program's share of the bias's gradient.
The multiplications name their `out`, which keeps autocast away from them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.triton import ceil_div, launch, store
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.passes import new_empty
from unihead_ops.ops.tower.feed_forward.call import BackwardCall, Call, new_kept
from unihead_ops.ops.tower.layer_norm import triton as layer_norm

_BLOCK_ROWS = _BLOCK_CHANNELS = 64


def forward(backend: Backend, call: Call) -> tuple[Tensor, ...]:
    input, branch = call.input.contiguous(), call.branch.contiguous()
    normal, inverse_deviation, expanded = kept = new_kept(call._replace(keep=True), new_empty)
    output = torch.empty_like(input)
    layer_norm.forward(
        input=input,
        branch=branch,
        total=output,
        total_bias=call.reduce_bias.contiguous(),
        normal=normal,
        inverse_deviation=inverse_deviation,
        eps=call.eps,
        centre=0.0,
    )
    torch.bmm(normal.transpose(0, 1), call.expand.mT, out=expanded)
    hidden = torch.empty_like(expanded) if call.keep else expanded
    _activate(expanded, call.expand_bias, hidden, grad_hidden=None, bias_sums=None)
    output.transpose(0, 1).baddbmm_(hidden, call.reduce.mT)
    return output, *(kept if call.keep else new_kept(call, new_empty))


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    needs_input, needs_expand, needs_expand_bias, needs_reduce, needs_reduce_bias = call.needs
    normal, inverse_deviation, expanded = [x.contiguous() for x in call.kept]
    expand, expand_bias, reduce, _ = call.layers
    grad_output = call.grad_output.contiguous()
    by_stream, (streams, rows, width) = grad_output.transpose(0, 1), expanded.shape

    grad_hidden = torch.bmm(by_stream, reduce, out=torch.empty_like(expanded))
    hidden = torch.empty_like(expanded)
    sums = inverse_deviation.new_empty(streams, ceil_div(rows, _BLOCK_ROWS), width)
    _activate(expanded, expand_bias, hidden, grad_hidden=grad_hidden, bias_sums=sums)
    of_reduce = _multiply(by_stream.mT, hidden) if needs_reduce else None
    del hidden
    of_expand = _multiply(grad_hidden.mT, normal.transpose(0, 1)) if needs_expand else None

    grad_input = None
    if needs_input:
        grad_normal = torch.empty_like(normal)
        torch.bmm(grad_hidden, expand, out=grad_normal.transpose(0, 1))
        del grad_hidden
        grad_input = torch.empty_like(normal)
        layer_norm.backward(
            normal=normal,
            inverse_deviation=inverse_deviation,
            grad_total=grad_output,
            grad_normal=grad_normal,
            grad_input=grad_input,
            centre=0.0,
        )
    of_expand_bias = sums.sum(1) if needs_expand_bias else None
    of_reduce_bias = grad_output.sum(0) if needs_reduce_bias else None
    gradients = grad_input, of_expand, of_expand_bias, of_reduce, of_reduce_bias
    return finish_gradients(gradients, [grad_output, *call.layers])


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out=a.new_empty(*a.shape[:2], b.shape[2]))


def _activate(expanded: Tensor, bias: Tensor, hidden: Tensor, **arguments: Any) -> None:
    """With `grad_hidden`, also takes that back through the GELU, in place."""
    streams, row_count, channels = expanded.shape
    launch(
        _bias_gelu,
        streams * ceil_div(row_count, _BLOCK_ROWS) * ceil_div(channels, _BLOCK_CHANNELS),
        expanded.device,
        input=expanded,
        bias=bias.contiguous(),
        hidden=hidden,
        row_count=row_count,
        CHANNELS=channels,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
        num_warps=8,
        **arguments,
    )


@triton.jit
def gelu(x):
    """The exact GELU, and its derivative."""
    cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327


@triton.jit(do_not_specialize=["row_count"])
def _bias_gelu(
    input,
    bias,
    hidden,
    grad_hidden,
    bias_sums,
    row_count,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    blocks = tl.cdiv(CHANNELS, BLOCK_CHANNELS)
    part = (tl.program_id(0) // blocks).to(tl.int64)
    stream = part // tl.cdiv(row_count, BLOCK_ROWS)
    rows = part % tl.cdiv(row_count, BLOCK_ROWS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channels = tl.program_id(0) % blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    offsets = (stream * row_count + rows) * CHANNELS + channels[None, :]
    inside = (rows < row_count) & (channels[None, :] < CHANNELS)

    x = tl.load(input + offsets, inside, 0.0).to(tl.float32)
    bias += stream * CHANNELS
    value, slope = gelu(x + tl.load(bias + channels, channels < CHANNELS, 0.0).to(tl.float32))
    if grad_hidden is not None:
        grad = tl.load(grad_hidden + offsets, inside, 0.0).to(tl.float32) * slope
        store(grad_hidden + offsets, grad, inside)
        tl.store(bias_sums + part * CHANNELS + channels, tl.sum(grad, 0), channels < CHANNELS)
    store(hidden + offsets, value, inside)
