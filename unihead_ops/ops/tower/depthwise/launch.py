"""Allocates the outputs and runs the kernels of one link.

A task is one part of one image's level. Each leaves its sums in a row of its own, and a later step
adds the rows, so there are no atomics and results repeat.

Forward, `forward` convolves and sums, and `finish_moments` turns the sums into moments. The sums
are of distances from one of the level's own values, so a large mean does not spoil the variance.
Backward, `activation_backward` convolves again rather than have the GELU's input kept, and
`backward` gives the input's gradient and the sums for all the others.
"""

from typing import Any

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.memory import new_buffer
from unihead_ops._core.levels import level_tokens
from unihead_ops._core.tensors import wide_type
from unihead_ops.ops.tower._steps import Tensors, run_kernel
from unihead_ops.ops.tower.depthwise.call import (
    OTHER_SUMS,
    BackwardCall,
    Call,
    gradient_rows,
    outputs,
)

_PART_TOKENS = 256


def forward(backend: Backend, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    input, sizes, running = _side_by_side(call.input, len(call.weight)), call.sizes, call.running
    output, output_moments, new_running = outputs(call, new_buffer)
    sums = pivots = None
    if running is not None:
        sums, pivots = _new_sums(input, sizes, kinds=2), torch.empty_like(output_moments[0])
    run_kernel(
        backend,
        "depthwise",
        "forward",
        tokens={"input": input},
        tables=_tables(backend, call),
        outputs={"output": output, "sums": sums, "pivots": pivots},
        **_options(call),
    )
    if sums is not None:
        run_kernel(
            backend,
            "depthwise",
            "finish_moments",
            tokens={"sums": sums if backend.is_gpu else sums.sum((1, 2))},
            tables={"pivots": pivots, "running": running},
            outputs={"moments": output_moments, "new_running": new_running},
            sizes=sizes,
            images=len(input),
            momentum=call.momentum,
            eps=call.eps,
        )
    return output, output_moments, new_running


def backward(backend: Backend, call: BackwardCall) -> tuple[Tensor, Tensor]:
    grad_output, grad_output_moments, output_moments, input, weight = call[:5]
    width, input = input.shape[2], _side_by_side(input, len(weight))
    tables, sizes = _tables(backend, call), call.sizes
    grad_conv = grad_output
    if call.gelu:
        grad_conv = new_buffer(input, input.shape)
        measured = None if grad_output_moments is None else output_moments
        run_kernel(
            backend,
            "depthwise",
            "activation_backward",
            tokens={"input": input, "grad_output": grad_output},
            tables=tables
            | {"output_moments": measured, "grad_output_moments": grad_output_moments},
            outputs={"grad_conv": grad_conv},
            **_options(call),
        )
    grad_input = new_buffer(input, input.shape)
    sums = _new_sums(input, sizes, kinds=weight.shape[-1] ** 2 + OTHER_SUMS)
    run_kernel(
        backend,
        "depthwise",
        "backward",
        tokens={"input": input, "grad_conv": grad_conv},
        tables=tables,
        outputs={"grad_input": grad_input, "sums": sums},
        **_options(call),
    )
    if width < len(weight):
        copies = grad_input.unflatten(2, (-1, width))
        grad_input = torch.sum(copies, 2, out=new_buffer(input, (*input.shape[:2], width)))
    return grad_input, _add_up(backend, call, sums)


def _add_up(backend: Backend, call: BackwardCall, sums: Tensor) -> Tensor:
    """Sums over the tasks, and for all but the moments over the levels too."""
    if backend.is_gpu:
        flat = sums.new_empty(sum(gradient_rows(call)) * sums.shape[4])
        run_kernel(backend, "depthwise", "finish_gradients", {"sums": sums}, {}, {"flat": flat})
        return flat
    of_levels = sums.sum((1, 2))
    totals = of_levels[:, :-2].sum(0)
    parts = totals[:-3].T, totals[-3:], of_levels[:, -2:].transpose(0, 1)
    return torch.cat([part.flatten() for part in parts])


def _side_by_side(input: Tensor, channels: int) -> Tensor:
    if input.shape[2] == channels:
        return input
    copies = new_buffer(input, (*input.shape[:2], channels))
    copies.unflatten(2, (-1, input.shape[2])).copy_(input[:, :, None])
    return copies


def _tables(backend: Backend, call: Call | BackwardCall) -> Tensors:
    taps = call.weight if backend.is_gpu else call.weight.flatten(1).T
    norm = {"moments": call.moments, "scale": call.scale, "shift": call.shift}
    return {"weight": taps, "bias": call.bias, **norm}


def _options(call: Call | BackwardCall) -> dict[str, Any]:
    return {"sizes": call.sizes, "parts": _parts(call.sizes), "gelu": call.gelu}


def _parts(sizes: list[int]) -> int:
    return -(-max(level_tokens(sizes)) // _PART_TOKENS)


def _new_sums(input: Tensor, sizes: list[int], kinds: int) -> Tensor:
    images, _, channels = input.shape
    shape = len(sizes) // 2, images, _parts(sizes), kinds, channels
    return new_buffer(input, shape, wide_type(input))
