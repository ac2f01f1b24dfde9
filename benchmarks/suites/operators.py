"""The four operators, called through their public functions once for each level."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import unihead_ops
from benchmarks.harness import OURS, Benchmark, Contender, Settings, peers, runtimes, sizes
from benchmarks.harness.inputs import Arguments, Shape, leaves, pyramid
from benchmarks.harness.sizes import OFFSETS, draw_map, draws, label
from unihead_ops import reference

Builders = dict[str, Callable[[], Contender]]
Rivals = dict[str, peers.Operator]

_AXIAL_RIVALS: Rivals = {"eager": reference.dual_axial_attention, "SDPA": peers.sdpa_dual_axial}
_CHANNEL_RIVALS: Rivals = {"eager": reference.channel_attention}
_DENSE_ATTENTIONS = {
    "dual_axial_attention": ("dual-axial attention", _AXIAL_RIVALS),
    "channel_attention": ("channel attention", _CHANNEL_RIVALS),
}


def deform_conv2d(settings: Settings) -> Iterator[Benchmark]:
    shapes = pyramid(*settings.image_size)
    for offsets, channels_last in itertools.product(OFFSETS, (False, True)):
        case = f"{offsets}, {'channels-last' if channels_last else 'NCHW'}"
        options: dict[str, Any] = {"offsets": offsets, "channels_last": channels_last}
        if not settings.on_gpu:
            yield convolution(
                settings, f"{shapes[1][0]}×{shapes[1][1]}, {case}", shapes[1:2], **options
            )
        if settings.on_gpu or offsets == "local":
            yield convolution(settings, f"pyramid, {case}", shapes, **options)

    for model, options in sizes.OTHER_LAYERS.items():
        benchmark = convolution(settings, model, shapes[:1], **options)
        yield replace(benchmark, work=f"{benchmark.work}, other layers")

    for draw in draws(settings):
        yield random_convolution(draw, settings)


def random_convolution(
    draw: sizes.Draw, settings: Settings, ours: peers.Operator = unihead_ops.deform_conv2d
) -> Benchmark:
    options = sizes.draw_convolution(draw)
    options["offsets"] = draw.choice(OFFSETS)
    batch, shape = draw_map(draw, settings, options["channels"])
    options["offset_groups"] = math.gcd(draw.choice([1, 1, 4, 16]), options["channels"])
    return convolution(settings, label(batch, shape, options), [shape], batch, ours, **options)


def convolution(
    settings: Settings,
    case: str,
    shapes: Sequence[Shape],
    batch: int | None = None,
    ours: peers.Operator = unihead_ops.deform_conv2d,
    **options: Any,
) -> Benchmark:
    levels = [settings.inputs(batch).deform_conv2d(shape, **options) for shape in shapes]
    narrow = [_in_one_type(arguments, settings.dtype) for arguments in levels]
    contenders: Builders = {
        OURS: partial(_per_level, ours, levels),
        "eager": partial(_per_level, reference.deform_conv2d, levels),
        "plain convolution": partial(_per_level, peers.plain_convolution, levels, is_peer=False),
    }
    for name, load in peers.CONVOLUTIONS.items():
        contenders[name] = partial(_loaded, load, narrow)
    if not settings.on_gpu and settings.dtype == torch.float32:
        contenders["ONNX Runtime"] = partial(runtimes.onnx_runtime, levels)
        contenders["OpenVINO"] = partial(runtimes.openvino, levels)
    return Benchmark("deformable convolution", case, contenders, is_standard=batch is None)


def ms_deform_attn(settings: Settings) -> Iterator[Benchmark]:
    shapes = pyramid(*settings.image_size, levels=4)
    for offsets in OFFSETS:
        yield attention(settings, "encoder", offsets, shapes, offsets=offsets)
    for queries, offsets in itertools.product((300, 900), OFFSETS):
        case = f"{queries} queries, {offsets}"
        yield attention(settings, "decoder", case, shapes, queries=queries, offsets=offsets)

    for draw in draws(settings):
        yield random_attention(draw, settings)


def random_attention(
    draw: sizes.Draw, settings: Settings, ours: peers.Operator = unihead_ops.ms_deform_attn
) -> Benchmark:
    batch, shapes, options = sizes.draw_attention(draw, settings)
    options["offsets"] = draw.choice(OFFSETS)
    case = label(batch, shapes[0], {"levels": len(shapes), **options})
    role = "decoder" if options["queries"] else "encoder"
    return attention(settings, role, case, shapes, batch, ours, **options)


def attention(
    settings: Settings,
    role: str,
    case: str,
    shapes: Sequence[Shape],
    batch: int | None = None,
    ours: peers.Operator = unihead_ops.ms_deform_attn,
    **options: Any,
) -> Benchmark:
    arguments = settings.inputs(batch).ms_deform_attn(shapes, **options)
    narrow = _in_one_type(arguments, settings.dtype)
    listed = {"spatial_shapes": list(shapes)}  # Spares the eager forms a read from the device.

    def kernel(load: peers.Loader) -> Contender:
        attend = load()
        return Contender(lambda: [attend(*narrow.values())], leaves(narrow))

    contenders: Builders = {
        OURS: partial(_per_level, ours, [arguments]),
        "eager": partial(_per_level, reference.ms_deform_attn, [arguments | listed]),
        "grid_sample": partial(_per_level, peers.grid_sample_attention, [narrow | listed]),
    }
    for name, load in peers.ATTENTION_KERNELS.items():
        if settings.on_gpu or not name.startswith("deformops"):
            contenders[name] = partial(kernel, load)
    if settings.on_gpu:
        contenders["FlashDeformAttn"] = partial(_flash_deform_attn, *narrow.values())
    return Benchmark(f"deformable attention, {role}", case, contenders, is_standard=batch is None)


def _flash_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Contender:
    """It reads each head's locations and logits from one tensor, which its users would predict."""
    from DCNv4.functions import FlashDeformAttnFunction

    packed = torch.cat([locations.flatten(3), weights.flatten(3).log()], dim=3).detach()
    arguments = value, shapes, starts, packed.requires_grad_(), len(value), weights.shape[4]
    return Contender(lambda: [FlashDeformAttnFunction.apply(*arguments)], [value, packed])


def dual_axial_attention(settings: Settings) -> Iterator[Benchmark]:
    return _dense_attentions(settings, "dual_axial_attention")


def channel_attention(settings: Settings) -> Iterator[Benchmark]:
    return _dense_attentions(settings, "channel_attention")


def _dense_attentions(settings: Settings, operator: str) -> Iterator[Benchmark]:
    yield dense_attention(settings, operator, "pyramid", pyramid(*settings.image_size))
    for draw in draws(settings):
        options = {
            "heads": draw.choice([1, 2, 3, 8]),
            "head_size": draw.choice(sizes.HEAD_SIZES),
        }
        batch, shape = draw_map(draw, settings, options["heads"] * options["head_size"])
        case = label(batch, shape, options)
        yield dense_attention(settings, operator, case, [shape], batch, **options)


def dense_attention(
    settings: Settings,
    operator: str,
    case: str,
    shapes: Sequence[Shape],
    batch: int | None = None,
    **options: int,
) -> Benchmark:
    work, rivals = _DENSE_ATTENTIONS[operator]
    levels = [getattr(settings.inputs(batch), operator)(shape, **options) for shape in shapes]
    functions = {OURS: getattr(unihead_ops, operator), **rivals}
    contenders: Builders = {n: partial(_per_level, f, levels) for n, f in functions.items()}
    if settings.compiled and batch is None:
        torch.compiler.reset()  # Every graph counts towards one function's recompile limit.
        contenders |= {f"compiled {n}": partial(_compiled, f, levels) for n, f in rivals.items()}
    return Benchmark(work, case, contenders, is_standard=batch is None)


def _compiled(function: peers.Operator, levels: Sequence[Arguments]) -> Contender:
    """One graph holds all the levels, which costs the host less than one for each."""
    each_level = _per_level(function, levels)
    return replace(each_level, forward=peers.compiled(each_level.forward))


def _per_level(
    function: peers.Operator, levels: Sequence[Arguments], is_peer: bool = True
) -> Contender:
    every_leaf = [leaf for arguments in levels for leaf in leaves(arguments)]
    return Contender(lambda: [function(**arguments) for arguments in levels], every_leaf, is_peer)


def _loaded(load: peers.Loader, levels: Sequence[Arguments]) -> Contender:
    return _per_level(load(), levels)


def _in_one_type(arguments: Arguments, dtype: torch.dtype) -> Arguments:
    """Peers want coordinates in the features' type. The cast is not on their clock."""
    return {
        name: value.detach().to(dtype).requires_grad_()
        if isinstance(value, Tensor) and value.requires_grad
        else value
        for name, value in arguments.items()
    }
