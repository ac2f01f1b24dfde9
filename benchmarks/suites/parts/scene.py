"""A random batch of images' objects, and a benchmark of work on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from benchmarks.harness import OURS, Benchmark, Contender, Settings, sizes
from benchmarks.harness.inputs import pyramid
from benchmarks.harness.targets import CLASSES, random_target
from unihead_models.parts.anchors import SIZE_MULTIPLE, Grid
from unihead_models.parts.inputs import Objects, round_up
from unihead_ops._core import examples

MOST_OBJECTS = 400  # in a batch

Forward = Callable[[], Sequence[Tensor]]


class Scene:
    """The objects as we take them, `objects`, and as mmdet does, `instances`."""

    def __init__(self, draw: sizes.Draw, settings: Settings) -> None:
        self.device = settings.device
        self.batch, shape = sizes.draw_images(draw, settings.pixels / 30, settings.pixels)
        self.shape = round_up(shape[0], SIZE_MULTIPLE), round_up(shape[1], SIZE_MULTIPLE)
        self.levels = pyramid(*self.shape)
        self.extents = torch.tensor([self.shape[::-1]] * self.batch, device=self.device)
        most = max(1, int(draw.between(1, MOST_OBJECTS) / self.batch))
        counts = [max(1, most // (1 + image)) for image in range(self.batch)]
        self.label = sizes.label(self.batch, self.shape, {"objects": sum(counts)})

        self.targets = [random_target(self.shape, count, self.device) for count in counts]
        self.objects = Objects.pack(self.targets, CLASSES, self.device)
        self.instances = [InstanceData(bboxes=t["boxes"], labels=t["labels"]) for t in self.targets]

    def grid(self, offset: float = 0.0) -> Grid:
        return Grid([torch.empty(0, 0, *shape) for shape in self.levels], self.extents, offset)

    def benchmark(
        self, work: str, forwards: Mapping[str, Forward], leaves: Sequence[Tensor] = ()
    ) -> Benchmark:
        """The first peer is the oracle. Work with `leaves` is timed with its backward pass."""
        return Benchmark(
            work,
            self.label,
            {name: partial(Contender, forward, leaves) for name, forward in forwards.items()},
            oracle=next(name for name in forwards if name != OURS),
            passes=("forward+backward",) if leaves else ("forward",),
            is_standard=False,
            tolerance=2 * examples.tolerance(torch.float32),  # Whatever `--dtype`, this is float32.
            can_capture=False,
        )


def scenes(settings: Settings, name: str) -> Iterator[Scene]:
    return (Scene(draw, settings) for draw in sizes.draws(settings, name))
