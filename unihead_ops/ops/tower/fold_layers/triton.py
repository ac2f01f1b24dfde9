"""Folds many layers in one launch.

Each layer is a job, with its own range of programs and its own copy of the code. Forward, a program
takes some whole rows of a weight. Backward, it takes some whole columns, whose sums are the norm's
gradients. All tensors are contiguous.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends.triton import Constants, block_size, ceil_div, launch, store
from unihead_ops._core.passes import new_empty
from unihead_ops.ops.tower.fold_layers import call as folding
from unihead_ops.ops.tower.fold_layers.call import BackwardCall, Call, gives_bias, stacks_of

_TILE_VALUES = 2048
_BACKWARD_COLUMNS = 32

_KINDS = folding.BIASED, folding.NORMED, folding.RUNNING, folding.CENTRED, folding.RESIDUAL
_CENTRE = tl.constexpr(folding.CENTRE)


@dataclass(frozen=True)
class _Job:
    """What is compiled in for one layer."""

    first: int  # Its programs.
    end: int
    place: int  # In its stack.
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    eps: float
    gives_bias: bool
    biased: bool
    normed: bool
    running: bool
    centred: bool
    residual: bool


def forward(backend: Backend, call: Call) -> list[Tensor]:
    results = folding.outputs(call, new_empty)
    _launch(_fold_layers_forward, call, results, is_backward=False)
    return results


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    gradients = folding.backward_outputs(call, new_empty)
    of_layers = tuple(
        [_arguments(*member) for members in stacks_of(call, gradients) for member in members]
    )
    grads = [grad.contiguous() for grad in call.grad_layers]
    _launch(_fold_layers_backward, call, grads, is_backward=True, gradients=of_layers)
    return gradients


def _arguments(*tensors: Tensor | None) -> tuple[Tensor | int, ...]:
    """Triton 3.6 takes no None inside a tuple. The job says which are absent."""
    return tuple([0 if tensor is None else tensor for tensor in tensors])


def _launch(
    kernel: Any,
    call: Call | BackwardCall,
    results: Sequence[Tensor],
    is_backward: bool,
    **more: Any,
) -> None:
    layers, shapes, remaining = [], [], iter(results)
    stacks = stacks_of(call, [tensor.contiguous() for tensor in call.tensors])
    for flags, members in zip(call.flags, stacks, strict=True):
        folded = next(remaining), next(remaining) if gives_bias(flags) else None
        layers += [_arguments(*member, *folded) for member in members]
        shapes.append(members[0].weight.shape)
    jobs = _jobs(tuple(zip(shapes, call.flags, call.counts, call.eps, strict=True)), is_backward)
    launch(kernel, jobs[-1].end, call.like.device, layers=tuple(layers), JOBS=jobs, **more)


@functools.cache
def _jobs(stacks: tuple[tuple[torch.Size, int, int, float], ...], is_backward: bool) -> Constants:
    jobs, first = [], 0
    for shape, flags, count, eps in stacks:
        rows, columns = shape[0], shape[1:].numel()
        block_columns = block_size(columns, 1, _BACKWARD_COLUMNS if is_backward else 2**20)
        block_rows = block_size(rows, 1, max(_TILE_VALUES // block_columns, 1))
        programs = ceil_div(columns, block_columns) if is_backward else ceil_div(rows, block_rows)
        tiles = rows, columns, block_rows, block_columns
        kinds = [bool(flags & kind) for kind in _KINDS]
        for place in range(count):
            jobs.append(
                _Job(first, first + programs, place, *tiles, eps, gives_bias(flags), *kinds)
            )
            first += programs
    return Constants(tuple(jobs))


@triton.jit
def _load(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def _norm(scale, shift, rows, columns, JOB: tl.constexpr):
    """The factor and the term that the layer's input has been through."""
    if JOB.running:
        factor = tl.rsqrt(_load(scale, rows, rows < JOB.rows) + JOB.eps)
        term = -_load(shift, rows, rows < JOB.rows) * factor
    else:
        factor = _load(scale, columns, columns < JOB.columns)
        term = _load(shift, columns, columns < JOB.columns)
    return factor, term


@triton.jit
def _fold_layers_forward(layers, JOBS: tl.constexpr):
    program = tl.program_id(0)
    for index in tl.static_range(len(layers)):
        if program >= JOBS[index].first and program < JOBS[index].end:
            _fold(layers[index], JOBS, index)


@triton.jit
def _fold(layer, JOBS: tl.constexpr, INDEX: tl.constexpr):
    JOB: tl.constexpr = JOBS[INDEX]
    part = tl.program_id(0) - JOB.first
    weight, bias, scale, shift, out_weight, out_bias = layer
    rows = part * JOB.block_rows + tl.arange(0, JOB.block_rows)[:, None]
    columns = tl.arange(0, JOB.block_columns)[None, :]
    exists, offsets = rows < JOB.rows, rows * JOB.columns + columns
    inside = exists & (columns < JOB.columns)
    matrix = _load(weight, offsets, inside)
    vector = tl.zeros(rows.shape, tl.float32)
    if JOB.biased:
        vector = _load(bias, rows, exists)
    if JOB.normed or JOB.running:
        factor, term = _norm(scale, shift, rows, columns, JOB)
        vector += tl.sum(matrix * term, 1)[:, None]
        matrix *= factor
    if JOB.centred:
        matrix += (vector / _CENTRE - tl.sum(matrix, 1)[:, None]) / JOB.columns
    if JOB.residual:
        matrix += tl.where(columns == JOB.columns // 2, 1.0, 0.0)
    store(out_weight + JOB.place * JOB.rows * JOB.columns + offsets, matrix, inside)
    if JOB.gives_bias:
        store(out_bias + JOB.place * JOB.rows + rows, vector, exists)


@triton.jit
def _fold_layers_backward(layers, gradients, JOBS: tl.constexpr):
    program = tl.program_id(0)
    for index in tl.static_range(len(layers)):
        if program >= JOBS[index].first and program < JOBS[index].end:
            _unfold(layers[index], gradients[index], JOBS, index)


@triton.jit
def _unfold(layer, gradients, JOBS: tl.constexpr, INDEX: tl.constexpr):
    JOB: tl.constexpr = JOBS[INDEX]
    part = tl.program_id(0) - JOB.first
    weight, _, scale, shift, grad_out_weight, grad_out_bias = layer
    grad_weight, grad_bias, grad_scale, grad_shift = gradients
    grad_out_weight += JOB.place * JOB.rows * JOB.columns
    across = tl.arange(0, JOB.block_columns)[None, :]
    columns = part * JOB.block_columns + across
    of_scale, of_shift = tl.zeros(columns.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    for first in range(0, JOB.rows, JOB.block_rows):
        rows = first + tl.arange(0, JOB.block_rows)[:, None]
        exists, offsets = rows < JOB.rows, rows * JOB.columns + columns
        inside = exists & (columns < JOB.columns)
        of_matrix = _load(grad_out_weight, offsets, inside)
        of_vector = tl.zeros(rows.shape, tl.float32)
        if JOB.gives_bias:
            of_vector = _load(grad_out_bias + JOB.place * JOB.rows, rows, exists)
        if JOB.centred:
            sums = tl.zeros(offsets.shape, tl.float32)
            for left in range(0, JOB.columns, JOB.block_columns):
                others = left + across
                sums += _load(
                    grad_out_weight, rows * JOB.columns + others, exists & (others < JOB.columns)
                )
            mean = tl.sum(sums, 1)[:, None] / JOB.columns
            of_matrix, of_vector = of_matrix - mean, mean / _CENTRE
        if JOB.normed:
            matrix = _load(weight, offsets, inside)
            of_scale += tl.sum(of_matrix * matrix, 0)[None, :]
            of_shift += tl.sum(of_vector * matrix, 0)[None, :]
        if JOB.normed or JOB.running:
            factor, term = _norm(scale, shift, rows, columns, JOB)
            of_matrix = of_matrix * factor + of_vector * term
        if JOB.running:
            store(grad_scale + rows, tl.zeros_like(of_vector), exists)
            store(grad_shift + rows, tl.zeros_like(of_vector), exists)
        store(grad_weight + offsets, of_matrix, inside)
        if JOB.biased:
            store(grad_bias + rows, of_vector, exists & (part == 0))
    if JOB.normed:
        store(grad_scale + columns, of_scale, columns < JOB.columns)
        store(grad_shift + columns, of_shift, columns < JOB.columns)
