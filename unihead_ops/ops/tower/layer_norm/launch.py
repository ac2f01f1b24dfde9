"""Allocates the outputs and runs the kernels."""

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer
from unihead_ops.ops.tower._steps import run_kernel
from unihead_ops.ops.tower.layer_norm.call import BackwardCall, Call, backward_outputs, outputs


def forward(backend: Backend, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    total, normal, inverse_deviation = outputs(call, new_buffer)
    run_kernel(
        backend,
        "layer_norm",
        "forward",
        tokens={"input": call.input, "branch": call.branch},
        tables={},
        outputs={
            "total": total if call.with_total else None,
            "normal": normal,
            "inverse_deviation": inverse_deviation,
        },
        eps=call.eps,
        centre=call.centre,
    )
    return total, normal, inverse_deviation


def backward(backend: Backend, call: BackwardCall) -> Tensor:
    grad_input = backward_outputs(call, new_buffer)
    run_kernel(
        backend,
        "layer_norm",
        "backward",
        tokens={
            "normal": call.normal,
            "grad_total": call.grad_total,
            "grad_normal": call.grad_normal,
        },
        tables={"inverse_deviation": call.inverse_deviation},
        outputs={"grad_input": grad_input},
        centre=call.centre,
    )
    return grad_input
