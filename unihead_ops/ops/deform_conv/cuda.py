"""Prepares the tensors for the CUDA kernels, and launches them.

Half precision takes one tensor-core kernel forward. Everything else works on bounded parts of the
column matrix, whose plain products go to cuBLAS, and so follow PyTorch's TF32 setting. Those
products all name their `out`, which keeps autocast away from them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops._backends import cuda as _cuda
from unihead_ops._backends.cuda import Card, Sums, card_of, gatherable, largest, sort_bytes
from unihead_ops._backends.memory import new_gradients
from unihead_ops._core.passes import new_empty
from unihead_ops._core.tensors import MaybeTensor, cast, dense
from unihead_ops.ops.deform_conv.call import BackwardCall, Call, as_given, as_tokens, on_tokens
from unihead_ops.ops.deform_conv.call import outputs as new_output
from unihead_ops.ops.deform_conv.geometry import Geometry

_SPARE_BINS = 256  # Also kSpareBins in csrc/deform_conv/cuda_backward.cu.
_RECORD_BYTES = 4


class Tile(NamedTuple):
    """A variant of the tensor-core kernel in csrc/deform_conv/cuda_forward.cu."""

    pixels: int
    outputs: int
    cost: int  # For comparing tiles: the cycles of L1 and shared-memory traffic in one step.


TILES = (Tile(128, 256, 1920), Tile(64, 256, 1344), Tile(64, 128, 960), Tile(32, 64, 416))


def choose_tile(batch: int, pixels: int, outputs: int, multiprocessors: int) -> Tile:
    """The tile that gives the busiest multiprocessor the least to do."""

    def cost(tile: Tile) -> int:
        blocks = batch * -(-pixels // tile.pixels) * -(-outputs // tile.outputs)
        return -(-blocks // multiprocessors) * tile.cost

    return min(TILES, key=cost)


def suits_tensor_cores(input: Tensor, geometry: Geometry) -> bool:
    """A step has 64 channels of one offset group, so much narrower groups would waste it."""
    channels = input.shape[2] // geometry.offset_groups
    return input.itemsize == 2 and geometry.groups == 1 and channels % 8 == 0 and channels >= 32


class _Part(NamedTuple):
    """Some whole images, or some output pixels of one. Named as the fields of ColumnPart."""

    columns: Tensor  # (groups, images · tokens, taps, channels of a group)
    first_image: int
    images: int
    first_token: int
    tokens: int

    def of(self, maps: Tensor) -> Tensor:
        images = slice(self.first_image, self.first_image + self.images)
        return maps[images, self.first_token : self.first_token + self.tokens]


def _parts(geometry: Geometry, input: Tensor, pixels: int) -> Iterator[_Part]:
    """Parts of nearly equal size, which share one buffer."""
    batch, _, channels = input.shape
    taps = geometry.kernel_h * geometry.kernel_w
    most = max(_cuda.WORKSPACE_BYTES // (taps * channels * input.itemsize), 1)
    images, tokens = _even_step(batch, max(most // pixels, 1)), _even_step(pixels, most)
    buffer = input.new_empty(images * tokens * taps * channels)
    for image in range(0, batch, images):
        for token in range(0, pixels, tokens):
            count, length = min(images, batch - image), min(tokens, pixels - token)
            shape = geometry.groups, count * length, taps, channels // geometry.groups
            columns = buffer[: count * length * taps * channels].view(shape)
            yield _Part(columns, image, count, token, length)


def _even_step(total: int, most: int) -> int:
    steps = -(-total // most)
    return -(-total // steps)


def _taps_first(weight: Tensor) -> Tensor:
    """`(outputs, kh, kw, channels of a group)`, contiguous and aligned."""
    weight = weight.permute(0, 2, 3, 1)
    # An axis of one may keep any stride, yet even a copy that is switched off must be aligned.
    weight = weight.contiguous().view(-1).view(weight.shape)
    return weight if weight.data_ptr() % _cuda.CHUNK_BYTES == 0 else weight.clone()


def _inputs(backend: Backend, input: Tensor, offset: Tensor, mask: Tensor | None) -> dict[str, Any]:
    dtype = _cuda.coordinate_type(input, offset, mask)

    def readable(tokens: MaybeTensor) -> MaybeTensor:
        if tokens is not None and tokens.stride(2) * dtype.itemsize > _cuda.MAX_STRIDE_BYTES:
            return dense(tokens, dtype)
        return cast(tokens, dtype)

    return {"input": gatherable(backend, input), "offset": readable(offset), "mask": readable(mask)}


def forward(backend: Backend, call: Call) -> Tensor:
    output = new_output(call, new_empty)
    _convolve(backend, on_tokens(call), as_tokens(call, output))
    return output


def _convolve(backend: Backend, call: Call, output: Tensor) -> None:
    input, offset, mask, weight, bias = call[:5]
    geometry = Geometry.of(call)
    fields = _inputs(backend, input, offset, mask) | geometry._asdict()
    weight = _taps_first(weight)
    card = card_of(backend, input.device)
    batch, pixels, outputs = output.shape
    if card.capability >= 80 and suits_tensor_cores(input, geometry):
        tile = choose_tile(batch, pixels, outputs, card.multiprocessors)
        backend.launch(
            "deform_conv_forward",
            **fields,
            weight=weight,
            bias=bias,
            output=output,
            tile_pixels=tile.pixels,
            tile_outputs=tile.outputs,
        )
        return
    matrices = weight.view(geometry.groups, outputs // geometry.groups, -1).mT
    for part in _parts(geometry, input, pixels):
        backend.launch("deform_conv_columns", **fields, **part._asdict())
        _multiply(part, matrices, bias, part.of(output))


def _multiply(part: _Part, matrices: Tensor, bias: Tensor | None, output: Tensor) -> None:
    groups, depth, width = matrices.shape
    if groups == 1:  # cuBLAS writes each image's output in place, in either layout.
        columns = part.columns.view(part.images, part.tokens, depth)
        matrices, product = matrices.expand(part.images, depth, width), output
    else:
        columns = part.columns.flatten(2)
        product = columns.new_empty(groups, columns.shape[1], width)
    if bias is None:
        torch.bmm(columns, matrices, out=product)
    else:
        torch.baddbmm(bias.reshape(groups, 1, width), columns, matrices, out=product)
    if groups > 1:
        by_group = product.view(groups, part.images, part.tokens, width).permute(1, 2, 0, 3)
        output.unflatten(2, (groups, width)).copy_(by_group)


def backward(backend: Backend, given: BackwardCall) -> list[Tensor]:
    call = on_tokens(given)
    grad_output, input, offset, mask, weight = call[:5]
    geometry, needs = Geometry.of(call), call.needs
    needs_input, needs_offset, needs_mask, needs_weight = needs
    fields = _inputs(backend, input, offset, mask) | geometry._asdict()
    grad_output = gatherable(backend, grad_output)
    _, pixels, outputs = grad_output.shape
    groups, taps = geometry.groups, geometry.kernel_h * geometry.kernel_w

    def bound() -> Tensor | float:
        column = largest(grad_output) * largest(weight.abs().sum(0, dtype=torch.float32))
        return column * largest(mask) * (pixels * taps)

    sums = Sums.for_gradient_of(input, bound) if needs_input else Sums()
    grad_offset, grad_mask = new_gradients((offset, mask), needs[1:3], fields["offset"].dtype)
    grad_weight = None
    matrices = _taps_first(weight).view(groups, outputs // groups, -1)

    for part in _parts(geometry, input, pixels):
        columns = part.columns.flatten(2)
        gradients = part.of(grad_output).reshape(-1, groups, outputs // groups).transpose(0, 1)
        if needs_input or needs_offset or needs_mask:
            torch.bmm(gradients, matrices, out=columns)
            planes, bins = part.images * geometry.offset_groups, input.shape[1] + _SPARE_BINS
            size = sort_bytes(planes, bins, part.tokens * taps, _RECORD_BYTES)
            backend.launch(
                "deform_conv_backward",
                **fields,
                **part._asdict(),
                **sums._asdict(),
                grad_offset=grad_offset,
                grad_mask=grad_mask,
                workspace=input.new_empty(size, dtype=torch.uint8),
                refill_columns=needs_weight,
            )
        else:
            backend.launch("deform_conv_columns", **fields, **part._asdict())
        if needs_weight:
            term = _wide_product(gradients.mT, columns, card_of(backend, input.device))
            grad_weight = term if grad_weight is None else grad_weight.add_(term)

    if grad_weight is not None:
        grad_weight = grad_weight.view(outputs, *weight.shape[2:], -1).permute(0, 3, 1, 2)
    return as_given(given, (sums.finish(backend, input), grad_offset, grad_mask, grad_weight))


def _wide_product(a: Tensor, b: Tensor, card: Card) -> Tensor:
    """In float32 throughout. For a half-precision result, cuBLAS may round its partial sums too."""
    product = a.new_empty(*a.shape[:2], b.shape[2], dtype=torch.float32)
    # Before sm_80, PyTorch refuses to give a float32 product of bfloat16 matrices.
    is_native = a.dtype == torch.float16 or (a.dtype == torch.bfloat16 and card.capability >= 80)
    if a.is_cuda and is_native:
        return torch.bmm(a, b, torch.float32, out=product)
    return torch.bmm(a.float(), b.float(), out=product)
