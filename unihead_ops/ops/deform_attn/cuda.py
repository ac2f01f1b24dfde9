"""Prepares the tensors for the CUDA kernels, and launches them.

DCNv3 uses the same code, with its own `kernel` and the fields of its `window`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends import cuda as _cuda
from unihead_ops._backends.cuda import Sums, card_of, gatherable, largest, sort_bytes
from unihead_ops._core.passes import new_empty
from unihead_ops._core.tensors import cast
from unihead_ops.ops.deform_attn.call import BackwardCall, Call, as_given, on_one_axis, outputs
from unihead_ops.ops.deform_attn.table import LevelTable

_RECORD_BYTES = 16  # Of Record in csrc/deform_attn/cuda_backward.cu.

# From this many samples for each pixel and head, sorting them saves more atomics than it costs.
SORT_DENSITY = 2.0


class Block(NamedTuple):
    """A variant of the kernels that go query by query."""

    threads: int
    deep_prefetch: bool  # The forward pass requests four samples at once, at half the occupancy.
    backward_threads: int  # At most 256 lets a second block work while the first is starting.


BLOCKS = (
    Block(512, False, 256),
    Block(256, False, 128),
    Block(128, True, 128),
    Block(64, True, 64),
)


def choose_block(rows: int, row_bytes: int, multiprocessors: int) -> Block:
    """The largest block, whose queries share most in L1, that still fills the card."""
    threads = rows * min(max(row_bytes // _cuda.CHUNK_BYTES, 4), 32)
    return next((b for b in BLOCKS if threads >= 4 * multiprocessors * b.threads), BLOCKS[-1])


def _block_for(backend: Backend, output: Tensor) -> Block:
    batch, queries, heads, head_size = output.shape
    card = card_of(backend, output.device)
    return choose_block(batch * queries * heads, head_size * output.itemsize, card.multiprocessors)


def _inputs(backend: Backend, call: Call | BackwardCall) -> dict[str, Any]:
    value, locations, weights, reference = call.value, call.locations, call.weights, call.reference

    def readable(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        tensor = cast(tensor, dtype)
        if _cuda.is_gatherable(tensor):
            return tensor
        return tensor.new_empty(tensor.shape).copy_(tensor)

    dtype = _cuda.coordinate_type(value, locations, weights)
    return {
        "value": gatherable(backend, value),
        "locations": readable(locations, dtype),
        "weights": readable(weights, dtype),
        "reference": None if reference is None else readable(reference, torch.float32),
    }


def forward(
    backend: Backend, call: Call, kernel: str = "deform_attn_forward", **window: Any
) -> Tensor:
    call = on_one_axis(call)
    output = outputs(call, new_empty)
    by_head = output.view(*output.shape[:2], *call.value.shape[2:])
    block = _block_for(backend, by_head)
    backend.launch(
        kernel,
        output=by_head,
        **_inputs(backend, call),
        **LevelTable.of(call)._asdict(),
        **window,
        threads=block.threads,
        deep_prefetch=block.deep_prefetch,
    )
    return output


def backward(
    backend: Backend, given: BackwardCall, kernel: str = "deform_attn_backward", **window: Any
) -> list[Tensor]:
    call = on_one_axis(given)
    needs_value, needs_locations, needs_weights = call.needs
    value, reference, table = call.value, call.reference, LevelTable.of(call)
    grad_output = call.grad_output.unflatten(2, value.shape[2:])
    inputs = _inputs(backend, call)
    locations, weights = inputs["locations"], inputs["weights"]
    batch, pixels, heads, _ = value.shape
    samples = weights.shape[1] * weights.shape[3]

    def bound() -> Tensor | float:
        return largest(grad_output) * largest(weights if reference is None else None) * samples

    sums = Sums.for_gradient_of(value, bound) if needs_value else Sums()
    grad_locations = locations.new_empty(locations.shape) if needs_locations else None
    # The softmax's gradient subtracts a mean from what is stored here, so that must not be rounded.
    weights_type = weights.dtype if reference is None else torch.float32
    grad_weights = weights.new_empty(weights.shape, dtype=weights_type) if needs_weights else None
    batched = {
        **inputs,
        "grad_output": gatherable(backend, grad_output),
        "sums": sums.sums,
        "grad_locations": grad_locations,
        "grad_weights": grad_weights,
    }

    images, workspace = batch, None
    if needs_value and (sums.range is not None or samples >= SORT_DENSITY * pixels):
        image_bytes = sort_bytes(heads, pixels, samples, _RECORD_BYTES)
        images = min(max(_cuda.WORKSPACE_BYTES // image_bytes, 1), batch)
        workspace = value.new_empty(images * image_bytes, dtype=torch.uint8)
    threads = _block_for(backend, grad_output).backward_threads
    for first in range(0, batch, images):
        part = {
            name: tensor if tensor is None or images == batch else tensor[first : first + images]
            for name, tensor in batched.items()
        }
        backend.launch(
            kernel,
            **part,
            **table._asdict(),
            **window,
            range=sums.range,
            workspace=workspace,
            threads=threads,
        )
    gradients = sums.finish(backend, value), grad_locations, grad_weights
    return as_given(given, gradients)
