"""The UniHead tower with one stem, two DAT blocks and two CIT pairs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import assemblies
from benchmarks.harness import OURS, Benchmark, Contender, Settings
from benchmarks.sizes import draw_map, draws, label
from unihead_ops._measure import clocks
from unihead_ops._measure.inputs import Shape, pyramid
from unihead_ops.nn import UniHead


def tower(settings: Settings) -> Iterator[Benchmark]:
    for channels_last in (False, True):
        case = "pyramid, " + ("channels-last" if channels_last else "NCHW")
        yield from _tower(
            settings, case, pyramid(*settings.image_size), channels_last=channels_last
        )
    for draw in draws(settings):
        options: dict[str, Any] = {
            "channels": draw.choice([64, 128, 256, 384]),
            "channels_last": draw.random() < 0.5,
        }
        batch, (height, width) = draw_map(draw, settings, options["channels"])
        shapes = pyramid(8 * height, 8 * width, levels=draw.randint(1, 5))
        case = label(batch, shapes[0], {"levels": len(shapes), **options})
        yield from _tower(settings, case, shapes, batch, **options)


def _tower(
    settings: Settings,
    case: str,
    shapes: Sequence[Shape],
    batch: int | None = None,
    channels: int = 256,
    channels_last: bool = False,
) -> Iterator[Benchmark]:
    """Inference in eval mode, and then training. Half precision is autocast, as users run it."""
    model = UniHead(channels).to(settings.device)
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
    inputs = settings.inputs(batch)
    levels = [inputs.feature_map(shape, channels, channels_last) for shape in shapes]

    def contender(
        build: Callable[[], assemblies.Assembly], module: Callable[..., Any] = model
    ) -> Contender:
        assembly = build()

        def forward() -> list[Tensor]:
            # Views, since PyTorch's FLOP counter cannot follow a module whose input is a leaf.
            views = [level[...] for level in levels] if torch.is_grad_enabled() else levels
            with assembly(), settings.autocast():
                class_features, box_features = module(views)
            return [*class_features, *box_features]

        return Contender(forward, [*levels, *model.parameters()])

    builders = {OURS: assemblies.ours, "eager": assemblies.eager, **assemblies.convolution_peers()}
    contenders = {name: partial(contender, build) for name, build in builders.items()}
    if settings.on_gpu and batch is None and channels_last:  # Compiling takes minutes.
        compiled = torch.compile(model, dynamic=False)
        contenders["compiled"] = partial(contender, builders["eager + torchvision"], compiled)

    benchmark = partial(
        Benchmark,
        "UniHead tower",
        case,
        contenders,
        is_standard=batch is None,
        tolerance=10 * clocks.tolerance(settings.dtype),
    )
    model.eval()
    yield benchmark(passes=("forward",))
    model.train()
    yield benchmark(passes=("forward+backward",))
