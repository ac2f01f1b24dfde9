"""The function, and the operator that carries it out."""

from typing import Any

import torch
from torch import Tensor

from unihead_ops._core.autograd import Formula
from unihead_ops._core.checks import check_alike
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Backward, Operator
from unihead_ops.ops.tower._steps import SHARED_LAUNCH
from unihead_ops.ops.tower.layer_norm import reference
from unihead_ops.ops.tower.layer_norm.call import (
    BackwardCall,
    Call,
    backward_outputs,
    check,
    check_backward,
    outputs,
)


def add_layer_norm(
    input: Tensor, branch: Tensor | None, *, eps: float, centre: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`input + branch`, and that sum brought to a mean of `centre` and a variance of one.

    The backward pass keeps only the second result, which the next layer keeps anyway.
    """
    check_alike("branch", branch, input)  # The operator sees only rows.
    # Through a copy of `input`, both gradients come to the kernel, which adds them for less.
    with_total = branch is not None or (torch.is_grad_enabled() and input.requires_grad)
    rows = input.flatten(0, -2), None if branch is None else branch.flatten(0, -2)
    total, normal = OPERATOR(Call(*rows, eps, centre, with_total))[:2]
    return total.view_as(input) if with_total else input, normal.view_as(input)


def _example(draw: Draw) -> Call:
    return Call(draw.rows(draw.channels), draw.rows(draw.channels), 1e-5, 0.25, True)


def _gradients(
    needs: Any, grad_total: Tensor | None, grad_normal: Tensor | None, **saved: Any
) -> dict[str, Tensor | None]:
    grad = grad_total if saved["with_total"] else None
    if grad_normal is not None:
        kept = saved["normal"], saved["inverse_deviation"], saved["centre"]
        grad = OPERATOR.run_backward(BackwardCall(grad, grad_normal, *kept))
    return {"input": grad, "branch": grad if needs.branch else None}


OPERATOR: Operator = Operator(
    name="layer_norm",
    package=__package__,
    arguments=Call,
    results=("total", "normal", "inverse_deviation"),
    differentiable=2,
    check=check,
    outputs=outputs,
    reference=reference.add_layer_norm,
    examples=[_example],
    flops=None,
    implementations=SHARED_LAUNCH,
    backward=Backward(arguments=BackwardCall, check=check_backward, outputs=backward_outputs),
    formula=Formula(("normal", "inverse_deviation"), _gradients),
)
