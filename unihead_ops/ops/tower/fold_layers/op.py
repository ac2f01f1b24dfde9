"""The function, and the operator that carries it out. On a CPU, the reference is quick enough."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from unihead_ops._backends import Kernels
from unihead_ops._core.autograd import Formula
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import EVERY_RESULT, Backward, Operator
from unihead_ops._core.passes import new_meta
from unihead_ops.ops.tower.fold_layers import reference
from unihead_ops.ops.tower.fold_layers.call import (
    BIASED,
    CENTRED,
    NARROW,
    NORMED,
    RESIDUAL,
    RUNNING,
    STACKED,
    BackwardCall,
    Call,
    backward_outputs,
    check,
    check_backward,
    gives_bias,
    outputs,
)

Name = TypeVar("Name")


class Stack(NamedTuple):
    """Layers that become one. call.py explains the flags, and the order of a layer's tensors."""

    flags: int
    layers: list[list[Tensor]]
    eps: float = 0.0


class Layer(NamedTuple):
    weight: Tensor
    bias: Any  # None, if the stack gives none.


def fold_layers(features: Tensor, stacks: Mapping[Name, Stack]) -> dict[Name, Layer]:
    """Each stack as one layer, for tokens like `features`."""
    call = _as_call(features.new_empty(0), list(stacks.values()))
    results, layers, at = OPERATOR(call), {}, 0
    for name, stack in stacks.items():
        has_bias = gives_bias(stack.flags)
        layers[name] = Layer(results[at], results[at + 1] if has_bias else None)
        at += 1 + has_bias
    return layers


def _as_call(like: Tensor, stacks: list[Stack]) -> Call:
    return Call(
        like,
        [tensor for stack in stacks for layer in stack.layers for tensor in layer],
        [stack.flags for stack in stacks],
        [len(stack.layers) for stack in stacks],
        [float(stack.eps) for stack in stacks],
    )


def _example(draw: Draw) -> Call:
    """A stack of each kind."""
    width = draw.channels

    def layer(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [draw.shared(draw.normal(*shape)) for shape in shapes]

    vector, wide = (width,), (2 * width, width)
    running = [x.detach().exp() for x in layer(vector, vector)]
    stacks = [
        Stack(
            BIASED | NORMED | NARROW | STACKED,
            [layer(wide, wide[:1], vector, vector) for _ in range(2)],
        ),
        Stack(NORMED | CENTRED, [layer((width, width), vector, vector)]),
        Stack(BIASED | RUNNING, [layer(vector, vector) + running], eps=0.1),
        Stack(BIASED | RESIDUAL, [layer((width, 1, 3, 3), vector)]),
    ]
    return _as_call(draw.weight(0).detach(), stacks)


def _gradients(needs: Any, grad_layers: list[Tensor | None], **saved: Any) -> dict[str, Any]:
    call = Call(**saved)
    if any(grad is None for grad in grad_layers):
        grad_layers = [
            call.like.new_zeros(like.shape, dtype=like.dtype) if grad is None else grad
            for grad, like in zip(grad_layers, outputs(call, new_meta), strict=True)
        ]
    gradients = OPERATOR.run_backward(BackwardCall._make((*call, grad_layers)))
    return {
        "tensors": [x if need else None for x, need in zip(gradients, needs.tensors, strict=True)]
    }


OPERATOR: Operator = Operator(
    name="fold_layers",
    package=__package__,
    arguments=Call,
    results=("layers",),
    differentiable=EVERY_RESULT,
    check=check,
    outputs=outputs,
    reference=reference.fold_layers,
    examples=[_example],
    flops=None,
    implementations=[Kernels("triton")],
    backward=Backward(arguments=BackwardCall, check=check_backward, outputs=backward_outputs),
    formula=Formula(Call._fields, _gradients),
)
