"""Prepares the tensors for the CPU kernels, and launches them.

DCNv3 uses the same code, with its own `kernel` and the fields of its `window`.
"""

from typing import Any, NamedTuple

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer, new_gradients, new_result
from unihead_ops._core.passes import Allocate
from unihead_ops._core.tensors import cast, dense, dense_rows, wide_type, widened
from unihead_ops.ops.deform_attn.call import BackwardCall, Call, as_given, on_one_axis, outputs
from unihead_ops.ops.deform_attn.table import LevelTable

_SAMPLES_PER_PART = 512  # Fewer would not repay a task.


class _Split(NamedTuple):
    """Into how many tasks an image's heads and queries are cut."""

    head_parts: int
    query_parts: int


def forward(
    backend: Backend, call: Call, kernel: str = "deform_attn_forward", **window: Any
) -> Tensor:
    call = on_one_axis(call)
    output = outputs(call, _allocator(call))
    split = _split(backend, call, has_window=bool(window))
    with widened(output.unflatten(2, call.value.shape[2:])) as wide:
        backend.launch(kernel, **_fields(call), **window, **split._asdict(), output=wide)
    return output


def backward(
    backend: Backend, given: BackwardCall, kernel: str = "deform_attn_backward", **window: Any
) -> list[Tensor]:
    call = on_one_axis(given)
    inputs, real = (call.value, call.locations, call.weights), wide_type(call.value)
    gradients = new_gradients(inputs, call.needs, real, _allocator(call))
    grad_value, grad_locations, grad_weights = gradients
    batch, pixels, heads, head_size = call.value.shape
    _, queries, _, samples = call.weights.shape
    split, value_sums = _split(backend, call, has_window=bool(window)), None
    if grad_value is not None and queries * samples >= 2 * pixels:
        value_sums = new_buffer(grad_value, (batch, heads, split.query_parts, pixels, head_size))
    elif grad_value is not None:  # A decoder's few samples would not repay sums of their own.
        split = _Split(heads, 1)
    backend.launch(
        kernel,
        **_fields(call),
        **window,
        **split._asdict(),
        value_sums=value_sums,
        grad_output=dense_rows(call.grad_output.unflatten(2, call.value.shape[2:]), real),
        grad_value=grad_value,
        grad_locations=grad_locations,
        grad_weights=grad_weights,
    )
    return as_given(given, gradients)


def _allocator(call: Call | BackwardCall) -> Allocate:
    """Only the modules pass a reference."""
    return new_result if call.reference is None else new_buffer


def _split(backend: Backend, call: Call | BackwardCall, *, has_window: bool) -> _Split:
    batch, queries, heads, samples = call.weights.shape
    # A window's heads are best kept together, until that takes many parts, each with its own sums.
    head_parts = 1 if has_window and backend.threads <= 4 * batch else heads
    most = queries * samples * heads // (head_parts * _SAMPLES_PER_PART)
    return _Split(head_parts, backend.parts_for(batch * head_parts, min(most, queries)))


def _fields(call: Call | BackwardCall) -> dict[str, Any]:
    real = wide_type(call.value)
    return {
        "value": dense_rows(call.value, real),
        "locations": dense(call.locations, real),
        "weights": dense_rows(call.weights, real),
        "reference": cast(call.reference, real),
        **LevelTable.of(call)._asdict(),
    }
