"""`predict` on a list and on a video, against the loops that a user would otherwise write."""

import itertools
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import av
from PIL import Image

from benchmarks.harness import OURS, Benchmark, Settings, sizes
from benchmarks.harness.inputs import Shape
from benchmarks.suites.pipeline.commands import MODEL
from benchmarks.suites.pipeline.data import race
from benchmarks.suites.pipeline.synthetic import photograph, write_video
from unihead_models import predict
from unihead_models.deploy.annotate import annotate_files
from unihead_models.deploy.controls import Controls
from unihead_models.detectors.base import Detector
from unihead_models.storage.card import ModelCard

_LOOP = "one at a time"


def _cases(settings: Settings, name: str) -> Iterator[tuple[str, Detector, list[Image.Image]]]:
    """Many small images or a few large ones, which the detector takes at their own size."""
    for draw in sizes.draws(settings, name):
        pixels = settings.pixels / draw.between(4, 100)
        _, (height, width) = sizes.draw_images(draw, pixels, pixels)
        shape: Shape = height // 2 * 2, width // 2 * 2
        count = max(2, min(16, settings.pixels // (2 * height * width)))
        card = ModelCard(MODEL, ["thing"], (min(shape), max(shape)))
        model = card.build().to(settings.device).eval()
        yield sizes.label(count, shape), model, [photograph(shape) for _ in range(count)]


def lists(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    def best_scores(model: Detector, images: list[Any], together: bool) -> list[Any]:
        run: Any = partial(predict, model, threshold=0, max_detections=10)
        return [found.scores[:1] for found in (run(images) if together else map(run, images))]

    for case, model, images in _cases(settings, "lists"):
        run = partial(best_scores, model, images)
        yield race("predict, a list", case, {OURS: partial(run, True), _LOOP: partial(run, False)})


def videos(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    calls = itertools.count()

    def ours(model: Detector, clip: Path) -> list[Any]:
        out = folder / str(next(calls))
        with redirect_stderr(StringIO()):
            annotate_files(model, [clip], out, Controls(threshold=0.3))
        return _count_frames(out / clip.name)

    def loop(model: Detector, clip: Path) -> list[Any]:
        with av.open(clip) as video:
            frames = (predict(model, frame.to_image()).draw() for frame in video.decode(video=0))
            write_video(folder / "loop.mp4", frames)
        return _count_frames(folder / "loop.mp4")

    for index, (case, model, frames) in enumerate(_cases(settings, "videos")):
        write_video(clip := folder / f"clip{index}.mp4", frames)
        forwards = {OURS: partial(ours, model, clip), _LOOP: partial(loop, model, clip)}
        yield race("predict, a video", case, forwards)


def _count_frames(path: Path) -> list[Any]:
    with av.open(path) as video:
        return [video.streams.video[0].frames]
