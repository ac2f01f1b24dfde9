"""The block on a CPU as a norm, two of PyTorch's multiplications and a GELU, chunk by chunk."""

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.gradients import finish_gradients
from unihead_ops._core.passes import new_empty
from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.tower._steps import run_kernel
from unihead_ops.ops.tower.feed_forward.call import BackwardCall, Call, Kept, Layers, new_kept
from unihead_ops.ops.tower.layer_norm import launch as layer_norm
from unihead_ops.ops.tower.linear.matmul import add_outer_products, project, row_chunks

_PART_ROWS = 64


def forward(backend: Backend, call: Call) -> tuple[Tensor, ...]:
    input, layers, keep = call.input, Layers(*call[2:6]), call.keep
    rows_of = input.flatten(0, 1), call.branch.flatten(0, 1)
    flat = layer_norm.forward(backend, layer_norm.Call(*rows_of, call.eps, 0.0, with_total=True))
    output, normal, inverse_deviation = (x.unflatten(0, input.shape[:2]) for x in flat)
    streams, width = layers.expand_bias.shape
    kept = new_buffer(input, (streams, len(input) if keep else 0, width))
    for stream, (expand, expand_bias, reduce, reduce_bias) in enumerate(zip(*layers, strict=True)):
        for rows in row_chunks(input):
            expanded = project(
                normal[rows, stream], expand, out=kept[stream, rows] if keep else None
            )
            hidden = torch.empty_like(expanded) if keep else expanded
            run_kernel(
                backend,
                "feed_forward",
                "activate",
                tokens={"input": expanded},
                tables={"bias": expand_bias},
                outputs={"hidden": hidden},
                part_rows=_PART_ROWS,
            )
            output[rows, stream].add_(project(hidden, reduce, reduce_bias))
    return output, *(Kept(normal, inverse_deviation, kept) if keep else new_kept(call, new_empty))


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    grad_output, kept, layers, needs = (
        call.grad_output,
        Kept(*call.kept),
        Layers(*call.layers),
        call.needs,
    )
    needs_input, needs_expand, _, needs_reduce, needs_reduce_bias = needs
    grad_normal = new_buffer(grad_output, grad_output.shape if needs_input else (0,))
    per_stream = []
    for stream, (expand, expand_bias, reduce, _) in enumerate(zip(*layers, strict=True)):
        of_expand = of_reduce = None
        bias_sums = []
        for rows in row_chunks(grad_output):
            grad = grad_output[rows, stream]
            grad_hidden = project(grad, reduce.T)
            hidden, sums = _activate_backward(
                backend, kept.expanded[stream, rows], expand_bias, grad_hidden
            )
            bias_sums.append(sums)
            if needs_reduce:
                of_reduce = add_outer_products(of_reduce, grad, hidden)
            if needs_expand:
                of_expand = add_outer_products(of_expand, grad_hidden, kept.normal[rows, stream])
            if needs_input:
                project(grad_hidden, expand.T, out=grad_normal[rows, stream])
        per_stream.append((of_expand, sum(bias_sums[1:], bias_sums[0]), of_reduce))

    grad_input = None
    if needs_input:
        tensors = grad_output, grad_normal, kept.normal, kept.inverse_deviation
        flat = layer_norm.BackwardCall._make([*[x.flatten(0, 1) for x in tensors], 0.0])
        grad_input = layer_norm.backward(backend, flat).view(grad_output.shape)
    stacks = zip(zip(*per_stream, strict=True), needs[1:4], strict=True)
    gradients = [
        grad_input,
        *(torch.stack(parts) if need else None for parts, need in stacks),
        grad_output.sum(0) if needs_reduce_bias else None,
    ]
    return finish_gradients(gradients, [grad_output, *layers])


def _activate_backward(
    backend: Backend, expanded: Tensor, bias: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes `grad` back through the GELU, in place. Returns the GELU, and the bias's gradient."""
    hidden = torch.empty_like(grad)
    sums = grad.new_empty(-(-len(grad) // _PART_ROWS), len(bias), dtype=wide_type(grad))
    run_kernel(
        backend,
        "feed_forward",
        "activate_backward",
        tokens={"input": expanded, "grad_hidden": grad},
        tables={"bias": bias},
        outputs={"hidden": hidden, "grad_input": grad, "bias_sums": sums},
        part_rows=_PART_ROWS,
    )
    return hidden, sums.sum(0)
