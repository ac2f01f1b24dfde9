"""Prepares the tensors for the CPU kernels, and launches them."""

from collections.abc import Sequence

from torch import Tensor

from unihead_ops._runtime import Backend
from unihead_ops.ops._autograd import new_gradients
from unihead_ops.ops._tensors import cast, dense, dense_rows, wide_type, widened
from unihead_ops.ops.deform_attn.table import LevelTable


def forward(
    backend: Backend,
    table: LevelTable,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    reference: Tensor | None,
    output: Tensor,
) -> None:
    with widened(output) as wide:
        inputs = _inputs(value, locations, weights, reference)
        backend.launch("deform_attn_forward", **inputs, output=wide, **table._asdict())


def backward(
    backend: Backend,
    table: LevelTable,
    grad_output: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    reference: Tensor | None,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    real = wide_type(value)
    gradients = new_gradients((value, locations, weights), needs, real)
    grad_value, grad_locations, grad_weights = gradients
    backend.launch(
        "deform_attn_backward",
        **_inputs(value, locations, weights, reference),
        grad_output=dense_rows(grad_output, real),
        grad_value=grad_value,
        grad_locations=grad_locations,
        grad_weights=grad_weights,
        **table._asdict(),
    )
    return gradients


def _inputs(
    value: Tensor, locations: Tensor, weights: Tensor, reference: Tensor | None
) -> dict[str, Tensor | None]:
    real = wide_type(value)
    return {
        "value": dense_rows(value, real),
        "locations": dense(locations, real),
        "weights": dense_rows(weights, real),
        "reference": cast(reference, real),
    }
