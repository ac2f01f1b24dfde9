"""The function, and the operator that carries it out."""

from functools import partial
from typing import Any

from torch import Tensor

from unihead_ops._core.autograd import Formula
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import Backward, Operator
from unihead_ops.ops.tower._steps import SHARED_LAUNCH
from unihead_ops.ops.tower.depthwise import reference
from unihead_ops.ops.tower.depthwise.call import (
    BackwardCall,
    Call,
    backward_outputs,
    check,
    check_backward,
    gradient_rows,
    outputs,
)


def depthwise(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    sizes: list[int],
    *,
    moments: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gelu: bool = False,
    running: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises, convolves, applies GELU and measures, each level by itself, in one pass.

    BatchNorm cannot start until all of a level is known. So it is cut in two: one link measures
    its output, and the next link applies those moments as it reads.

    Args:
        input: `(B, S, C)` tokens, with at least one in every level. With a whole fraction of
            the channels, it stands for that many copies side by side.
        weight, bias: `(C, 1, 1, 1)` or `(C, 1, 3, 3)`, and `(C,)`. The padding is zeros.
        moments: `(2, levels, C)`: the means and inverse deviations that normalise the input.
        scale, shift: `(C,)`, both or neither, applied after that.
        running: `(2, C)`: BatchNorm's running mean and variance. With them, the output of the
            GELU is measured. A level that has only one value takes its moments from them.

    Returns:
        The output, its moments, and the running values after one step for each level in turn.
        The last two are empty without `running`.
    """
    link = input, weight, bias, moments, scale, shift
    return OPERATOR(Call(*link, running, sizes, gelu, momentum, eps))


def _example(side: int, draw: Draw) -> Call:
    """A link in the middle of a chain, for two streams."""
    width, levels = 2 * draw.channels, len(draw.sizes) // 2
    return Call(
        input=draw.tokens(width),
        weight=draw.shared(draw.normal(width, 1, side, side).sigmoid() / side),
        bias=draw.shared(draw.normal(width) / 4),
        moments=draw.shared(draw.normal(2, levels, width).sigmoid() + 0.5),
        scale=draw.shared(draw.normal(width).sigmoid() + 0.5),
        shift=draw.shared(draw.normal(width).sigmoid() + 0.5),
        running=draw.shared(draw.normal(2, width).exp()).detach(),
        sizes=draw.sizes,
        gelu=True,
        momentum=0.1,
        eps=0.1,
    )


def _gradients(
    needs: Any, grad_output: Tensor | None, grad_output_moments: Tensor | None, **saved: Any
) -> dict[str, Tensor]:
    input, weight = saved["input"], saved["weight"]
    if grad_output is None:
        grad_output = input.new_zeros(*input.shape[:2], weight.shape[0])
    if saved["output_moments"].shape[2] == 0:
        grad_output_moments = None
    kept = [saved[name] for name in BackwardCall._fields[2:]]
    call = BackwardCall(grad_output, grad_output_moments, *kept)
    grad_input, flat = OPERATOR.run_backward(call)
    parts = flat.split([rows * weight.shape[0] for rows in gradient_rows(call)])
    gradients = {
        "input": grad_input,
        "weight": parts[0].view(weight.shape),
        "bias": parts[1],
        "scale": parts[2],
        "shift": parts[3],
        "moments": parts[4].view(2, -1, weight.shape[0]),
    }
    return {name: gradient for name, gradient in gradients.items() if getattr(needs, name)}


def _flops(call: Call | BackwardCall) -> int:
    return 2 * call.input.shape[0] * call.input.shape[1] * call.weight.numel()


OPERATOR: Operator = Operator(
    name="depthwise",
    package=__package__,
    arguments=Call,
    results=("output", "output_moments", "new_running"),
    differentiable=2,
    check=check,
    outputs=outputs,
    reference=reference.depthwise,
    examples=[partial(_example, 3), partial(_example, 1)],
    flops=_flops,
    implementations=SHARED_LAUNCH,
    backward=Backward(
        arguments=BackwardCall,
        check=check_backward,
        outputs=backward_outputs,
        flops=lambda call: 2 * _flops(call),
    ),
    formula=Formula(BackwardCall._fields, _gradients),
)
