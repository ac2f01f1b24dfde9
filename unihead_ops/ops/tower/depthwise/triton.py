"""One link of a depthwise chain: normalise, convolve, apply GELU, and sum for the next norm.

A program takes 64 channels of one task, which is a run of tokens of one image's level, and walks
it 16 tokens at a time. Tokens are contiguous `(images, S, channels)`, so each tap is a tile of
whole cache lines, most of which an earlier tap has fetched. Weights and sums stay in registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from unihead_ops._backends.triton import ceil_div, launch, narrow, opaque, pack_sizes, reveal, store
from unihead_ops.ops.tower.feed_forward.triton import gelu

_TOKENS = tl.constexpr(16)
_CHANNELS = tl.constexpr(64)
_TASKS = tl.constexpr(64)  # Whose sums are added in one step.


def forward(gelu: bool, **arguments: Any) -> None:
    _launch_tasks(_depthwise_forward, GELU=gelu, num_warps=4, **arguments)


def activation_backward(gelu: bool, **arguments: Any) -> None:
    _launch_tasks(_depthwise_activation_backward, num_warps=4, **arguments)


def backward(gelu: bool, bias: Tensor, **arguments: Any) -> None:
    # Twice the warps halve each thread's share of the twelve tiles of sums.
    _launch_tasks(_depthwise_backward, num_warps=8, **arguments)


def finish_moments(sums: Tensor, sizes: list[int], images: int, **arguments: Any) -> None:
    _, _, parts, _, channels = sums.shape
    launch(
        _depthwise_finish_moments,
        ceil_div(channels, _CHANNELS.value),
        sums.device,
        sums=sums,
        sizes=pack_sizes(sizes),
        images=opaque(images),
        tasks=opaque(images * parts),
        CHANNELS=channels,
        **arguments,
    )


def finish_gradients(sums: Tensor, flat: Tensor) -> None:
    levels, images, parts, kinds, channels = sums.shape
    launch(
        _depthwise_finish_gradients,
        len(flat) // channels * ceil_div(channels, _CHANNELS.value),
        sums.device,
        sums=sums,
        flat=flat,
        tasks=opaque(images * parts),
        LEVELS=levels,
        KINDS=kinds,
        CHANNELS=channels,
    )


def _launch_tasks(
    kernel: Any, input: Tensor, weight: Tensor, sizes: list[int], parts: int, **arguments: Any
) -> None:
    images, _, channels = input.shape
    launch(
        kernel,
        len(sizes) // 2 * images * parts * ceil_div(channels, _CHANNELS.value),
        input.device,
        input=input,
        weight=weight,
        grid_sizes=(pack_sizes(sizes), opaque(images), opaque(parts)),
        CHANNELS=channels,
        SIZE=weight.shape[3],
        **arguments,
    )


class _Task(NamedTuple):
    index: tl.tensor  # Among all tasks: (level, image, part).
    level: tl.tensor
    levels: tl.tensor
    leads: tl.tensor  # Whether it is its level's first.
    count: tl.tensor  # The level's tokens in all images, as a float.
    height: tl.tensor
    width: tl.tensor
    first: tl.tensor  # The run of tokens, within the level.
    last: tl.tensor
    start: tl.tensor  # The level's first token in the first image,
    origin: tl.tensor  # and in this task's image.
    channels: tl.tensor  # (1, _CHANNELS)


@triton.jit
def _find_task(grid_sizes, CHANNELS: tl.constexpr):
    sizes = grid_sizes[0]
    images, parts = reveal(grid_sizes[1]), reveal(grid_sizes[2])
    blocks = tl.cdiv(CHANNELS, _CHANNELS)
    index = tl.program_id(0) // blocks
    level, image, part = index // parts // images, index // parts % images, index % parts
    zero = tl.zeros_like(index)
    height, width, start, total = zero, zero, zero, zero
    for other in tl.static_range(len(sizes) // 2):
        rows, columns = reveal(sizes[2 * other]), reveal(sizes[2 * other + 1])
        height = tl.where(level == other, rows, height)
        width = tl.where(level == other, columns, width)
        start = tl.where(level == other, total, start)
        total += rows * columns
    run = tl.cdiv(tl.cdiv(height * width, parts), _TOKENS) * _TOKENS
    return _Task(
        index.to(tl.int64),
        level,
        tl.full((), len(sizes) // 2, tl.int32),
        (image == 0) & (part == 0),
        (height * width).to(tl.float32) * images,
        height,
        width,
        part * run,
        tl.minimum(part * run + run, height * width),
        start.to(tl.int64),
        image.to(tl.int64) * total + start,
        tl.program_id(0) % blocks * _CHANNELS + tl.arange(0, _CHANNELS)[None, :],
    )


@triton.jit
def _row(table, row, task, CHANNELS: tl.constexpr, absent: tl.constexpr = 0.0):
    """The task's channels of one row of a `(rows, CHANNELS)` table, which may be None."""
    if table is None:
        values = tl.full((1, _CHANNELS), absent, tl.float32)
    else:
        pointers = table + row * CHANNELS + task.channels
        values = tl.load(pointers, task.channels < CHANNELS, 0.0).to(tl.float32)
    return values


@triton.jit
def _put_row(table, row, values, task, CHANNELS: tl.constexpr):
    tl.store(table + row * CHANNELS + task.channels, values, task.channels < CHANNELS)


@triton.jit
def _total(tile):
    return tl.sum(tile, 0)[None, :]


@triton.jit
def _read_link(weight, moments, scale, shift, task, CHANNELS: tl.constexpr, SIZE: tl.constexpr):
    """The taps, and the `gain` and `offset` that normalise the input."""
    taps = ()
    for tap in tl.static_range(SIZE * SIZE):
        pointers = weight + task.channels * (SIZE * SIZE) + tap
        taps += (tl.load(pointers, task.channels < CHANNELS, 0.0).to(tl.float32),)
    inverse_deviation = _row(moments, task.levels + task.level, task, CHANNELS, 1.0)
    gain = inverse_deviation * _row(scale, 0, task, CHANNELS, 1.0)
    offset = _row(shift, 0, task, CHANNELS) - _row(moments, task.level, task, CHANNELS) * gain
    return taps, gain, offset


@triton.jit
def _tile(origin, tokens, task, CHANNELS: tl.constexpr):
    """Where a column of the task's tokens lies, and which of its values exist."""
    inside = (tokens < task.last) & (task.channels < CHANNELS)
    return (origin + tokens) * CHANNELS + task.channels, inside


@triton.jit
def _neighbours(pointers, inside, tokens, dy, dx, task, CHANNELS: tl.constexpr):
    """The tile that is `dy` rows and `dx` columns away, and where it is on the map."""
    if dy != 0:
        moved = tokens + dy * task.width
        inside &= (moved >= 0) & (moved < task.height * task.width)
    if dx != 0:
        inside &= tokens % task.width != (0 if dx < 0 else task.width - 1)
    step = (dy * task.width + dx).to(tl.int64) * CHANNELS
    return tl.load(pointers + step, inside, 0.0).to(tl.float32), inside


@triton.jit
def _convolve(
    pointers, inside, tokens, link, bias, task, CHANNELS: tl.constexpr, SIZE: tl.constexpr
):
    taps, gain, offset = link
    conv = tl.broadcast_to(bias, pointers.shape)
    for tap in tl.static_range(SIZE * SIZE):
        x, on_map = _neighbours(
            pointers,
            inside,
            tokens,
            tap // SIZE - SIZE // 2,
            tap % SIZE - SIZE // 2,
            task,
            CHANNELS,
        )
        conv += tl.where(on_map, x * gain + offset, 0.0) * taps[tap]
    return conv


@triton.jit
def _depthwise_forward(
    input,
    weight,
    bias,
    moments,
    scale,
    shift,
    output,
    sums,
    pivots,
    grid_sizes,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    GELU: tl.constexpr,
):
    task = _find_task(grid_sizes, CHANNELS)
    link = _read_link(weight, moments, scale, shift, task, CHANNELS, SIZE)
    biases = _row(bias, 0, task, CHANNELS)
    distances = tl.zeros((_TOKENS, _CHANNELS), tl.float32)
    squares = tl.zeros((_TOKENS, _CHANNELS), tl.float32)
    if sums is not None:
        # Every task of a level finds the same pivot: the first image's output at the centre.
        centre = tl.full((1, 1), task.height // 2 * task.width + task.width // 2, tl.int32)
        pointers = input + (task.start + centre) * CHANNELS + task.channels
        exists = task.channels < CHANNELS
        pivot = gelu(_convolve(pointers, exists, centre, link, biases, task, CHANNELS, SIZE))[0]
        if task.leads:
            _put_row(pivots, task.level, pivot, task, CHANNELS)

    for first in range(task.first, task.last, _TOKENS):
        tokens = first + tl.arange(0, _TOKENS)[:, None]
        offsets, inside = _tile(task.origin, tokens, task, CHANNELS)
        value = _convolve(input + offsets, inside, tokens, link, biases, task, CHANNELS, SIZE)
        if GELU:
            value = gelu(value)[0]
        value = narrow(value, output.dtype.element_ty)
        tl.store(output + offsets, value, inside)
        if sums is not None:
            distance = tl.where(inside, value.to(tl.float32) - pivot, 0.0)
            distances += distance
            squares += distance * distance
    if sums is not None:
        _put_row(sums, 2 * task.index, _total(distances), task, CHANNELS)
        _put_row(sums, 2 * task.index + 1, _total(squares), task, CHANNELS)


@triton.jit
def _sum_of_tasks(sums, first, last, channels, KINDS: tl.constexpr, CHANNELS: tl.constexpr):
    """Adds the first of each task's `KINDS` rows."""
    total = tl.zeros((_TASKS, _CHANNELS), tl.float32)
    for start in range(first, last, _TASKS):
        tasks = start + tl.arange(0, _TASKS)[:, None]
        pointers = sums + tasks.to(tl.int64) * (KINDS * CHANNELS) + channels[None, :]
        total += tl.load(pointers, (tasks < last) & (channels[None, :] < CHANNELS), 0.0)
    return tl.sum(total, 0)


@triton.jit
def _depthwise_finish_gradients(
    sums, flat, tasks, LEVELS: tl.constexpr, KINDS: tl.constexpr, CHANNELS: tl.constexpr
):
    """A program gives some channels of one tap, one vector, or one level's moment."""
    blocks, TAPS = tl.cdiv(CHANNELS, _CHANNELS), KINDS - 5
    row = tl.program_id(0) // blocks
    channels = tl.program_id(0) % blocks * _CHANNELS + tl.arange(0, _CHANNELS)
    moment = row - (KINDS - 2)
    kind = tl.where(moment < 0, row, KINDS - 2 + moment // LEVELS)
    first = tl.where(moment < 0, 0, moment % LEVELS) * reveal(tasks)
    last = first + tl.where(moment < 0, LEVELS, 1) * reveal(tasks)
    total = _sum_of_tasks(sums + kind * CHANNELS, first, last, channels, KINDS, CHANNELS)
    places = tl.where(row < TAPS, channels * TAPS + row, row * CHANNELS + channels)
    tl.store(flat + places, total, channels < CHANNELS)


@triton.jit
def _depthwise_finish_moments(
    sums,
    pivots,
    running,
    moments,
    new_running,
    sizes,
    images,
    tasks,
    momentum,
    eps,
    CHANNELS: tl.constexpr,
):
    """Turns the sums into each level's moments, and moves the running values once for each."""
    channels = tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS)
    exists = channels < CHANNELS
    running_mean = tl.load(running + channels, exists, 0.0).to(tl.float32)
    running_variance = tl.load(running + CHANNELS + channels, exists, 1.0).to(tl.float32)
    for level in tl.static_range(len(sizes) // 2):
        tokens = reveal(sizes[2 * level]) * reveal(sizes[2 * level + 1])
        count = tokens.to(tl.float32) * reveal(images)
        mean, variance = running_mean, running_variance  # For a lone value.
        if count > 1:
            first, last = level * reveal(tasks), (level + 1) * reveal(tasks)
            distance = _sum_of_tasks(sums, first, last, channels, 2, CHANNELS) / count
            square = _sum_of_tasks(sums + CHANNELS, first, last, channels, 2, CHANNELS) / count
            mean = tl.load(pivots + level * CHANNELS + channels, exists, 0.0) + distance
            variance = square - distance * distance
            variance = tl.where(variance < 0, 0.0, variance)
            running_mean += momentum * (mean - running_mean)
            running_variance += momentum * (variance * count / (count - 1) - running_variance)
        tl.store(moments + level * CHANNELS + channels, mean, exists)
        inverses = moments + (len(sizes) // 2 + level) * CHANNELS
        tl.store(inverses + channels, tl.rsqrt(variance + eps), exists)
    tl.store(new_running + channels, running_mean, exists)
    tl.store(new_running + CHANNELS + channels, running_variance, exists)


@triton.jit
def _depthwise_activation_backward(
    input,
    weight,
    bias,
    moments,
    scale,
    shift,
    grad_output,
    grad_output_moments,
    output_moments,
    grad_conv,
    grid_sizes,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """From the gradients of the output and of its moments to that of the convolution."""
    task = _find_task(grid_sizes, CHANNELS)
    link = _read_link(weight, moments, scale, shift, task, CHANNELS, SIZE)
    biases = _row(bias, 0, task, CHANNELS)

    # Through the moments, an output's gradient gains `constant + linear · (output - mean)`.
    share = tl.where(task.count > 1, 1 / task.count, 0.0)
    inverse = _row(output_moments, task.levels + task.level, task, CHANNELS)
    grad_inverse = _row(grad_output_moments, task.levels + task.level, task, CHANNELS)
    linear = -share * grad_inverse * inverse * inverse * inverse
    constant = share * _row(grad_output_moments, task.level, task, CHANNELS)
    mean = _row(output_moments, task.level, task, CHANNELS)

    for first in range(task.first, task.last, _TOKENS):
        tokens = first + tl.arange(0, _TOKENS)[:, None]
        offsets, inside = _tile(task.origin, tokens, task, CHANNELS)
        conv = _convolve(input + offsets, inside, tokens, link, biases, task, CHANNELS, SIZE)
        value, slope = gelu(conv)
        value = narrow(value, input.dtype.element_ty).to(tl.float32)  # As it was measured.
        grad = tl.load(grad_output + offsets, inside, 0.0).to(tl.float32)
        store(grad_conv + offsets, (grad + constant + linear * (value - mean)) * slope, inside)


@triton.jit
def _depthwise_backward(
    input,
    weight,
    moments,
    scale,
    shift,
    grad_conv,
    grad_input,
    sums,
    grid_sizes,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """From the convolution's gradient to the input's, and to the task's share of all others."""
    task = _find_task(grid_sizes, CHANNELS)
    taps, gain, offset = _read_link(weight, moments, scale, shift, task, CHANNELS, SIZE)
    mean = _row(moments, task.level, task, CHANNELS)
    zeros = tl.zeros((_TOKENS, _CHANNELS), tl.float32)
    of_bias, of_gain, of_shift = zeros, zeros, zeros
    of_taps = ()
    for _ in tl.static_range(SIZE * SIZE):
        of_taps += (zeros,)

    for first in range(task.first, task.last, _TOKENS):
        tokens = first + tl.arange(0, _TOKENS)[:, None]
        offsets, inside = _tile(task.origin, tokens, task, CHANNELS)
        x = tl.load(input + offsets, inside, 0.0).to(tl.float32)
        grad_normal = zeros
        updated = ()
        for tap in tl.static_range(SIZE * SIZE):
            grad = _neighbours(
                grad_conv + offsets,
                inside,
                tokens,
                SIZE // 2 - tap // SIZE,
                SIZE // 2 - tap % SIZE,
                task,
                CHANNELS,
            )[0]
            grad_normal += grad * taps[tap]
            updated += (of_taps[tap] + grad * (x * gain + offset),)
            if tap == SIZE * SIZE // 2:
                of_bias += grad
        of_taps = updated
        of_gain += grad_normal * (x - mean)
        of_shift += grad_normal
        store(grad_input + offsets, grad_normal * gain, inside)

    inverse_deviation = _row(moments, task.levels + task.level, task, CHANNELS, 1.0)
    rows = ()
    for tap in tl.static_range(SIZE * SIZE):
        rows += (_total(of_taps[tap]),)
    grad_gain, grad_shift = _total(of_gain), _total(of_shift)
    rows += (_total(of_bias), grad_gain * inverse_deviation, grad_shift)
    rows += (-grad_shift * gain, grad_gain * _row(scale, 0, task, CHANNELS, 1.0))
    for row in tl.static_range(len(rows)):
        _put_row(sums, task.index * len(rows) + row, rows[row], task, CHANNELS)
