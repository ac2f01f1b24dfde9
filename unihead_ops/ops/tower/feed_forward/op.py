"""The function, and the operator that carries it out."""

from typing import Any

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.autograd import Formula
from unihead_ops._core.checks import check_alike
from unihead_ops._core.examples import Draw
from unihead_ops._core.gradients import spread_gradients
from unihead_ops._core.operator import Backward, Operator
from unihead_ops._core.passes import wants_gradients
from unihead_ops._core.tensors import cast
from unihead_ops.ops.tower.feed_forward import reference
from unihead_ops.ops.tower.feed_forward.call import (
    BackwardCall,
    Call,
    Kept,
    Layers,
    backward_outputs,
    check,
    check_backward,
    outputs,
)


def feed_forward(
    input: Tensor,
    branch: Tensor,
    expand: Tensor,
    expand_bias: Tensor,
    reduce: Tensor,
    reduce_bias: Tensor,
    *,
    eps: float,
) -> Tensor:
    """`x + reduce(gelu(expand(norm(x))))` for each stream `x` of `input + branch`, in their type.

    Args:
        input, branch: `(…, streams, C)`.
        expand, expand_bias: `(streams, hidden, C)` and `(streams, hidden)`.
        reduce, reduce_bias: `(streams, C, hidden)` and `(streams, C)`.
        eps: of the norm, which has no scale or shift.
    """
    check_alike("branch", branch, input)  # The operator sees only rows.
    dtype = input.dtype
    layers = cast(expand, dtype), expand_bias, cast(reduce, dtype), cast(reduce_bias, dtype)
    tensors = input.flatten(0, -3), branch.flatten(0, -3), *layers
    return OPERATOR(Call(*tensors, eps, wants_gradients(tensors)))[0].view_as(input)


def _example(draw: Draw) -> Call:
    width, hidden = draw.channels, 2 * draw.channels
    return Call(
        input=draw.rows(2, width),
        branch=draw.rows(2, width),
        expand=draw.weight(2, hidden, width, inputs=width),
        expand_bias=draw.shared(draw.normal(2, hidden)),
        reduce=draw.weight(2, width, hidden, inputs=hidden),
        reduce_bias=draw.weight(2, width),
        eps=1e-5,
        keep=True,
    )


def _saves(call: Call) -> tuple[str, ...]:
    return *Layers._fields, *(Kept._fields if call.keep else ("input", "branch"))


def _gradients(needs: Any, grad_output: Tensor, **saved: Any) -> dict[str, Tensor | None]:
    layers = [saved[name] for name in Layers._fields]
    if saved["keep"]:
        kept = [saved[name] for name in Kept._fields]
    else:  # A graph that was exported without gradients.
        again = Call._make((saved["input"], saved["branch"], *layers, saved["eps"], True))
        kept = list(OPERATOR.run_again(again)[1:])
    flags = [needs.input or needs.branch, *needs[2:6]]
    found = OPERATOR.run_backward(BackwardCall(grad_output, kept, layers, flags))
    grad_total, *of_layers = spread_gradients(found, flags)
    return {
        "input": grad_total,
        "branch": grad_total,
        **dict(zip(Layers._fields, of_layers, strict=True)),
    }


def _backward_flops(call: BackwardCall) -> int:
    input, expand, _, reduce, _ = call.needs
    return 2 * call.grad_output.shape[0] * call.layers[0].numel() * (1 + input + expand + reduce)


OPERATOR: Operator = Operator(
    name="feed_forward",
    package=__package__,
    arguments=Call,
    results=("output", *Kept._fields),
    check=check,
    outputs=outputs,
    reference=reference.feed_forward,
    examples=[_example],
    flops=lambda call: 4 * call.input.shape[0] * call.expand.numel(),
    implementations=[Kernels("cpu"), Kernels("triton")],
    backward=Backward(
        arguments=BackwardCall,
        check=check_backward,
        outputs=backward_outputs,
        flops=_backward_flops,
    ),
    formula=Formula(_saves, _gradients),
)
