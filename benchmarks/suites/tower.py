"""The UniHead tower with one stem, two DAT blocks and two CIT pairs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import OURS, Benchmark, Settings, assemblies, layers, peers
from benchmarks.harness.inputs import Shape, pyramid
from benchmarks.harness.sizes import draw_pyramid, draws, label
from unihead_ops.nn import UniHead


def tower(settings: Settings) -> Iterator[Benchmark]:
    for channels_last in (False, True):
        case = "pyramid, " + ("channels-last" if channels_last else "NCHW")
        yield from on_levels(
            settings, case, pyramid(*settings.image_size), channels_last=channels_last
        )
    for draw in draws(settings):
        options: dict[str, Any] = {
            "channels": draw.choice([64, 128, 256, 384]),
            "channels_last": draw.choice([False, True]),
        }
        batch, shapes = draw_pyramid(draw, settings, options["channels"])
        case = label(batch, shapes[0], {"levels": len(shapes), **options})
        yield from on_levels(settings, case, shapes, batch, **options)


def on_levels(
    settings: Settings,
    case: str,
    shapes: Sequence[Shape],
    batch: int | None = None,
    channels: int = 256,
    channels_last: bool = False,
) -> Iterator[Benchmark]:
    model = layers.placed(UniHead(channels), settings, channels_last)
    inputs = settings.inputs(batch)
    levels = [inputs.feature_map(shape, channels, channels_last) for shape in shapes]

    contender = partial(layers.contender, settings, [levels])
    builders = {OURS: assemblies.ours, "eager": assemblies.eager, **assemblies.convolution_peers()}
    contenders = {name: partial(contender, model, build) for name, build in builders.items()}
    if settings.compiled and batch is None and channels_last:
        compiled: Any = peers.compiled(model)
        contenders["compiled"] = partial(contender, compiled, builders["eager + torchvision"])
    benchmark = Benchmark("UniHead tower", case, contenders, is_standard=batch is None)
    return layers.in_both_modes(settings, model, benchmark)
