"""Allocates the outputs and runs the kernels of one link.

A task is one part of one image's level. Each leaves its sums in a row of its own, and PyTorch adds
the rows, so there are no atomics and results repeat.

Forward, `forward` convolves and sums, and `finish_moments` turns the sums into moments. The sums
are of distances from one of the level's own values, so a large mean does not spoil the variance.
Backward, `activation_backward` convolves again rather than have the GELU's input kept, and
`backward` gives the input's gradient and the sums for all the others.
"""

from typing import Any

from torch import Tensor

from unihead_ops.ops._kernels import Tensors, new_buffer, run_kernel
from unihead_ops.ops._levels import level_tokens
from unihead_ops.ops._tensors import wide_type

_PART_TOKENS = 256


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    running: Tensor | None,
    sizes: list[int],
    gelu: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    link = _link(input, weight, bias, moments, scale, shift)
    tasks = _tasks(sizes, gelu)
    output = new_buffer(input, input.shape)
    output_moments, new_running = new_statistics(input, sizes, running)
    if running is None:
        outputs = {"output": output, "sums": None, "pivots": None}
        run_kernel("depthwise", "forward", link, outputs, **tasks)
        return output, output_moments, new_running

    sums, pivots = (
        _new_sums(input, tasks, kinds=2),
        output_moments.new_empty(output_moments.shape[1:]),
    )
    run_kernel(
        "depthwise", "forward", link, {"output": output, "sums": sums, "pivots": pivots}, **tasks
    )
    run_kernel(
        "depthwise",
        "finish_moments",
        {"sums": sums.sum((1, 2)), "pivots": pivots, "running": running},
        {"moments": output_moments, "new_running": new_running},
        sizes=sizes,
        images=len(input),
        momentum=momentum,
        eps=eps,
    )
    return output, output_moments, new_running


def backward(
    grad_output: Tensor,
    grad_output_moments: Tensor | None,
    output_moments: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    sizes: list[int],
    gelu: bool,
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and `(levels, taps + 5, C)` sums.

    Those are each level's share of the gradients of the taps, the bias, the scale and the shift,
    and the gradients of its two moments.
    """
    link = _link(input, weight, bias, moments, scale, shift)
    tasks = _tasks(sizes, gelu)
    grad_conv = grad_output
    if gelu:
        grad_conv = new_buffer(input, input.shape)
        incoming = {
            "grad_output": grad_output,
            "grad_output_moments": grad_output_moments,
            "output_moments": None if grad_output_moments is None else output_moments,
        }
        run_kernel(
            "depthwise", "activation_backward", link | incoming, {"grad_conv": grad_conv}, **tasks
        )
    grad_input = new_buffer(input, input.shape)
    sums = _new_sums(input, tasks, kinds=weight.shape[-1] ** 2 + 5)
    outputs: Tensors = {"grad_input": grad_input, "sums": sums}
    run_kernel("depthwise", "backward", link | {"grad_conv": grad_conv}, outputs, **tasks)
    return grad_input, sums.sum((1, 2))


def new_statistics(
    input: Tensor, sizes: list[int], running: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For the output's moments and the new running values. They are empty without `running`."""
    channels = 0 if running is None else input.shape[2]
    moments = input.new_empty(2, len(sizes) // 2, channels, dtype=wide_type(input))
    return moments, moments.new_empty(2, channels)


def _link(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
) -> Tensors:
    taps = weight.flatten(1).T.contiguous()
    return {
        "input": input.contiguous(),
        "weight": taps,
        "bias": bias,
        "moments": moments,
        "scale": scale,
        "shift": shift,
    }


def _tasks(sizes: list[int], gelu: bool) -> dict[str, Any]:
    return {"sizes": sizes, "parts": -(-max(level_tokens(sizes)) // _PART_TOKENS), "gelu": gelu}


def _new_sums(input: Tensor, tasks: dict[str, Any], kinds: int) -> Tensor:
    images, _, channels = input.shape
    shape = len(tasks["sizes"]) // 2, images, tasks["parts"], kinds, channels
    return new_buffer(input, shape, wide_type(input))
