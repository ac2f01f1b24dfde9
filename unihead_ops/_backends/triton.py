"""What all Triton kernels share: launching, matrix products, strides and pyramid levels.

This module imports Triton, so import it, and any kernel module, only at the first launch.

Triton compiles a kernel again whenever an integer argument starts or stops being 1 or a multiple
of 16, and inside a tuple `do_not_specialize` has no effect. So every integer that depends on the
image size travels as `opaque(n)`, and the kernel gets it back with `reveal`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from unihead_ops._core import plans
from unihead_ops._core.levels import level_tokens
from unihead_ops._core.tensors import rounds_float32_products

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))

# Token indices within one image are 32-bit, with room for `opaque`. Addresses are 64-bit.
MAX_TOKENS = 2**30 - 2


def launch(kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    """Run `programs` instances of `kernel` on `device` and its current stream.

    The grid has one dimension, because the other two end at 65,535.
    """
    if programs == 0:
        return
    if (recording := plans.thread.recording) is not None:
        _launch_and_record(recording, kernel, programs, arguments)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](**arguments)
    else:
        kernel[(programs,)](**arguments)


def _launch_and_record(
    recording: plans.Recording, kernel: Any, programs: int, arguments: dict[str, Any]
) -> None:
    """A replay goes straight to the kernel that Triton chose for these arguments."""
    with recording.paused():
        compiled = kernel[(programs,)](**arguments)
    if INTERPRETED:
        recording.note(kernel[(programs,)], (), arguments)
    else:
        ordered = [arguments[name] for name in kernel.arg_names]
        # As Inductor launches: the grid, the stream, the kernel, and no metadata or hooks.
        head = programs, 1, 1, plans.STREAM, compiled.function, compiled.packed_metadata
        recording.keep(compiled)  # Its module is unloaded when it dies.
        recording.note(compiled.run, (*head, None, None, None, *ordered), {}, as_pointers=True)


def ceil_div(dividend: int, divisor: int) -> int:
    """`triton.cdiv` for the host, at a tenth of its cost."""
    return -(-dividend // divisor)


def block_size(size: int, smallest: int = 16, largest: int = 2**20) -> int:
    """The power of two that covers `size`, within bounds. `tl.dot` needs at least 16."""
    return min(max(1 << (size - 1).bit_length(), smallest), largest)


def dot_precision(dtype: torch.dtype) -> str:
    """The `PRECISION` of `dot`: TF32 only where PyTorch's own matrix products would use it."""
    allowed = dtype == torch.float32 and rounds_float32_products("cuda")
    return "tf32" if allowed else "ieee"


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b` in float32. `total` may be None."""
    if INTERPRETED:  # The interpreter would multiply bfloat16's bits as integers.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if PRECISION == "tf32":
        a = _nearest_tf32(a)
        b = _nearest_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _nearest_tf32(x):
    """Tensor cores cut off the low 13 bits, which would make every product a little too small."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round float32 `x` to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        result = rounded.to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def store(pointers, x, mask):
    """Store float32 `x`, rounded to the type that `pointers` point to."""
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def fast_log2(x):
    """One instruction, within two roundings or 2⁻²², where `tl.log2` takes about thirty."""
    return tl.log2(x) if INTERPRETED else libdevice.fast_log2f(x)


def opaque(n: int) -> int:
    """Encode `n` as an odd number above 1, on which Triton does not specialise."""
    return 2 * n + 3


@triton.jit
def reveal(encoded):
    """The inverse of `opaque`."""
    return (encoded >> 1) - 1


@dataclass(frozen=True)
class Constants:
    """Frozen dataclasses, as one `constexpr`. Triton 3.6 would drop a named tuple's fields."""

    items: tuple[Any, ...]

    def __getitem__(self, index: int) -> Any:
        return self.items[index]

    @property
    def count(self) -> int:
        return len(self.items)


class Strided(NamedTuple):
    """A kernel argument: a tensor whose last dimension is dense, and its other strides."""

    data: Tensor
    strides: tuple[int, ...]  # Opaque, and counted in units.
    unit: tl.constexpr  # Tells the compiler that rows are aligned, for 16-byte accesses.


_ALIGNED, _UNALIGNED = tl.constexpr(8), tl.constexpr(1)


def strided(tensor: Tensor) -> Strided:
    """Describe `tensor` for a kernel, which reads its strides with `stride`.

    It is copied only if its last dimension is not dense, so outputs must be dense there.
    """
    *strides, last = tensor.stride()
    row = tensor.shape[-1]
    if last != 1 and row > 1:
        tensor = tensor.contiguous()
        *strides, last = tensor.stride()
    if math.gcd(row, *strides) % 8 == 0:
        return Strided(tensor, tuple([opaque(step // 8) for step in strides]), _ALIGNED)
    return Strided(tensor, tuple([opaque(step) for step in strides]), _UNALIGNED)


@triton.jit
def stride(tensor, DIM: tl.constexpr):
    """One 64-bit stride of a `Strided` argument, in elements."""
    return reveal(tensor.strides[DIM].to(tl.int64)) * tensor.unit


def pack_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    """`[H0, W0, H1, W1, …]` as a kernel argument. Only the number of levels is compiled in."""
    if (tokens := sum(level_tokens(sizes))) > MAX_TOKENS:
        raise ValueError(f"an image may have at most {MAX_TOKENS} tokens, but got {tokens}")
    return tuple([opaque(size) for size in sizes])


def count_tiles(sizes: Sequence[int], tile_tokens: int) -> int:
    """The number of tiles in one image, when no tile spans two levels."""
    return sum(ceil_div(tokens, tile_tokens) for tokens in level_tokens(sizes))


@triton.jit
def level_of_tile(sizes, tile, tile_tokens):
    """Find one of an image's `count_tiles` tiles, or a block of them.

    Returns its level, that level's first token, height and width, and the index within the level
    of the tile's first token. With `tile_tokens` 1, this finds tokens.
    """
    level = tl.zeros_like(tile)
    start, height, width, first = level, level, level, level
    tokens_before = 0
    tiles_before = 0
    for index in tl.static_range(len(sizes) // 2):
        rows, columns = reveal(sizes[2 * index]), reveal(sizes[2 * index + 1])
        reached = tile >= tiles_before
        level = tl.where(reached, index, level)
        start = tl.where(reached, tokens_before, start)
        height = tl.where(reached, rows, height)
        width = tl.where(reached, columns, width)
        first = tl.where(reached, (tile - tiles_before) * tile_tokens, first)
        tokens_before += rows * columns
        tiles_before += tl.cdiv(rows * columns, tile_tokens)
    return level, start, height, width, first


@triton.jit
def tiles_of_level(sizes, level, tile_tokens):
    """The first of one level's tiles within its image, and how many there are."""
    first = 0
    count = 0
    for index in tl.static_range(len(sizes) // 2):
        tiles = tl.cdiv(reveal(sizes[2 * index]) * reveal(sizes[2 * index + 1]), tile_tokens)
        first += tl.where(index < level, tiles, 0)
        count += tl.where(index == level, tiles, 0)
    return first, count
