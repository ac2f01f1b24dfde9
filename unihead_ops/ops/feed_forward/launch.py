"""Runs both products and the activation chunk by chunk. Tokens are `(rows, streams, channels)`.

Only the hidden values from before the bias and GELU are kept. The backward kernel gives those
after them again, in the pass that it makes for the gradient.
"""

import torch
from torch import Tensor

from unihead_ops.ops._kernels import new_buffer, run_kernel
from unihead_ops.ops._tensors import wide_type
from unihead_ops.ops.linear.products import add_outer_products, project, row_chunks

_PART_ROWS = 64


def forward(
    input: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    reduce_bias: Tensor,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the expanded tokens, of which there are none without `keep`."""
    streams, width = expand_bias.shape
    output = new_buffer(input, input.shape)
    kept = new_buffer(input, (streams, len(input) if keep else 0, width))
    for stream in range(streams):
        for rows in row_chunks(input):
            expanded = project(
                input[rows, stream], expand[stream], out=kept[stream, rows] if keep else None
            )
            hidden = torch.empty_like(expanded) if keep else expanded
            run_kernel(
                "feed_forward",
                "activate",
                tokens={"input": expanded},
                tables={"bias": expand_bias[stream]},
                outputs={"hidden": hidden},
                part_rows=_PART_ROWS,
            )
            project(hidden, reduce[stream], reduce_bias[stream], out=output[rows, stream])
    return output, kept


def backward(
    grad_output: Tensor,
    kept: Tensor,
    input: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    """The gradients of the last four tensors, as far as `needs` asks for them."""
    needs_input, needs_expand, _, needs_reduce = needs
    grad_input = new_buffer(input, input.shape if needs_input else (0,))
    unexpand, unreduce = expand.mT, reduce.mT
    per_stream = []
    for stream in range(len(expand)):
        of_expand = of_reduce = None
        bias_sums = []
        for rows in row_chunks(input):
            x, grad = input[rows, stream], grad_output[rows, stream]
            # A graph that was exported without gradients has kept nothing.
            expanded = kept[stream, rows] if kept.numel() else project(x, expand[stream])
            grad_hidden = project(grad, unreduce[stream])
            hidden, sums = _activate_backward(expanded, expand_bias[stream], grad_hidden)
            bias_sums.append(sums)
            if needs_reduce:
                of_reduce = add_outer_products(of_reduce, grad, hidden)
            if needs_expand:
                of_expand = add_outer_products(of_expand, grad_hidden, x)
            if needs_input:
                project(grad_hidden, unexpand[stream], out=grad_input[rows, stream])
        per_stream.append((of_expand, sum(bias_sums[1:], bias_sums[0]), of_reduce))

    weights = zip(
        zip(*per_stream, strict=True), (expand, expand_bias, reduce), needs[1:], strict=True
    )
    gradients = [torch.stack(parts).to(weight.dtype) for parts, weight, need in weights if need]
    return [grad_input, *gradients] if needs_input else gradients


def _activate_backward(expanded: Tensor, bias: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Takes `grad` back through the GELU, in place. Returns the GELU, and the bias's gradient."""
    hidden = torch.empty_like(grad)
    sums = grad.new_empty(-(-len(grad) // _PART_ROWS), len(bias), dtype=wide_type(grad))
    run_kernel(
        "feed_forward",
        "activate_backward",
        tokens={"input": expanded, "grad_hidden": grad},
        tables={"bias": bias},
        outputs={"hidden": hidden, "grad_input": grad, "bias_sums": sums},
        part_rows=_PART_ROWS,
    )
    return hidden, sums.sum(0)
