"""The modules of `unihead_ops.nn`, against themselves on eager operators and on peers'."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from benchmarks.harness import OURS, Benchmark, Settings, assemblies, layers, sizes
from benchmarks.suites.modules.cases import Attention, Convolution
from unihead_ops import nn as ours


def convolutions(settings: Settings) -> Iterator[Benchmark]:
    """torchvision's module is no more than a call of its function, as "eager + torchvision" is."""
    for kind, count in ((ours.DeformConv2d, 3), (ours.ModulatedDeformConv2dPack, 1)):
        for draw in sizes.draws(settings, kind.__name__):
            case = Convolution(draw, settings)
            peers = assemblies.convolution_peers()
            yield from _race(settings, case.label, case.build(kind), case.tensors[:count], peers)


def attention(settings: Settings) -> Iterator[Benchmark]:
    for draw in sizes.draws(settings, "MSDeformAttn"):
        case = Attention(draw, settings)
        module = case.build(ours.MSDeformAttn, case.width, case.levels, case.heads, case.points)
        arguments = [case.query, case.references, case.value, case.shapes]
        yield from _race(settings, case.label, module, arguments, assemblies.attention_peers())


def samplers(settings: Settings) -> Iterator[Benchmark]:
    for kind in (ours.DCNv3, ours.DCNv4):
        for draw in sizes.draws(settings, kind.__name__):
            groups = draw.choice([2, 4, 10, 20])
            batch, shape = sizes.draw_map(draw, settings, 16 * groups)
            x = settings.inputs(batch).normal(batch, *shape, 16 * groups).detach()
            arguments: list[Any] = [x] if kind is ours.DCNv3 else [x.flatten(1, 2), shape]
            arguments[0].requires_grad_()
            module = layers.with_lively_weights(kind(16 * groups, group=groups))
            case = sizes.label(batch, shape, {"groups": groups})
            yield from _race(settings, case, module.to(settings.device), arguments, {})


def transformers(settings: Settings) -> Iterator[Benchmark]:
    for kind, streams in ((ours.DualAxialTransformer, 1), (ours.CrossTaskTransformer, 2)):
        for draw in sizes.draws(settings, kind.__name__):
            channels, channels_last = draw.choice([32, 96, 256, 512]), draw.choice([False, True])
            batch, shape = sizes.draw_map(draw, settings, channels)
            case = sizes.label(batch, shape, {"channels": channels, "channels_last": channels_last})
            inputs = settings.inputs(batch)
            maps = [inputs.feature_map(shape, channels, channels_last) for _ in range(streams)]
            module = layers.placed(kind(channels), settings, channels_last)
            yield from _race(settings, case, module, maps, {})


def _race(
    settings: Settings,
    case: str,
    module: nn.Module,
    arguments: Sequence[Any],
    peers: Mapping[str, Callable[[], assemblies.Assembly]],
) -> Iterator[Benchmark]:
    contenders = {
        name: partial(layers.contender, settings, arguments, module, build)
        for name, build in {OURS: assemblies.ours, "eager": assemblies.eager, **peers}.items()
    }
    benchmark = Benchmark(f"nn.{type(module).__name__}", case, contenders, is_standard=False)
    return layers.in_both_modes(settings, module, benchmark)
