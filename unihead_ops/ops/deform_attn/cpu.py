"""Prepares the tensors for the CPU kernels, and launches them.

DCNv3 uses the same code, with its own `kernel` and the fields of its `window`.
"""

from typing import Any

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_gradients, new_result
from unihead_ops._core.tensors import cast, dense, dense_rows, wide_type, widened
from unihead_ops.ops.deform_attn.call import BackwardCall, Call, as_given, on_one_axis, outputs
from unihead_ops.ops.deform_attn.table import LevelTable


def forward(
    backend: Backend, call: Call, kernel: str = "deform_attn_forward", **window: Any
) -> Tensor:
    call = on_one_axis(call)
    output = outputs(call, new_result)
    with widened(output.unflatten(2, call.value.shape[2:])) as wide:
        backend.launch(kernel, **_fields(call), **window, output=wide)
    return output


def backward(
    backend: Backend, given: BackwardCall, kernel: str = "deform_attn_backward", **window: Any
) -> list[Tensor]:
    call = on_one_axis(given)
    inputs, real = (call.value, call.locations, call.weights), wide_type(call.value)
    gradients = new_gradients(inputs, call.needs, real)
    grad_value, grad_locations, grad_weights = gradients
    backend.launch(
        kernel,
        **_fields(call),
        **window,
        grad_output=dense_rows(call.grad_output.unflatten(2, call.value.shape[2:]), real),
        grad_value=grad_value,
        grad_locations=grad_locations,
        grad_weights=grad_weights,
    )
    return as_given(given, gradients)


def _fields(call: Call | BackwardCall) -> dict[str, Any]:
    real = wide_type(call.value)
    return {
        "value": dense_rows(call.value, real),
        "locations": dense(call.locations, real),
        "weights": dense_rows(call.weights, real),
        "reference": cast(call.reference, real),
        **LevelTable.of(call)._asdict(),
    }
