"""Opening annotations, loading images and scoring results, against pycocotools and torchvision."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from benchmarks.harness import OURS, Benchmark, Contender, Settings, sizes
from benchmarks.suites.pipeline.synthetic import SyntheticSplit
from unihead_models.data import load_dataset
from unihead_models.evaluation.coco import Kind, score_coco
from unihead_models.evaluation.results import read_results

COCO_SHAPE = (480, 640)
MOST_OPENED, MOST_SCORED, LOADED = 5000, 150, 8  # images; the first is COCO's validation set
KINDS: tuple[Kind, ...] = ("bbox", "segm")

Forwards = Mapping[str, Callable[[], list[Any]]]  # Each gives arrays or numbers to compare.


def opening(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    def forwards(split: SyntheticSplit) -> Forwards:
        return {
            OURS: lambda: [len(load_dataset(split.root, "val").labels)],
            "pycocotools": lambda: [len(COCO(split.annotations).anns)],
        }

    for index, draw in enumerate(sizes.draws(settings, "opening")):
        count = _draw_count(draw, settings, MOST_OPENED)
        split = SyntheticSplit(folder / str(index), count, COCO_SHAPE)
        yield race("opening annotations", sizes.label(count, COCO_SHAPE), forwards(split))


def loading(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    def forwards(split: SyntheticSplit, masks: bool) -> Forwards:
        keys = ["boxes", "labels", *(["masks"] if masks else [])]
        ours = load_dataset(split.root, "val")
        ours.with_masks = masks
        to_float = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
        with redirect_stdout(io.StringIO()):
            peer = CocoDetection(split.images, str(split.annotations), to_float)

        def load(dataset: Any) -> list[Any]:
            for index in range(LOADED):
                image, target = dataset[index]
            return [image, *(target[key] for key in keys if key != "labels")]

        peer = wrap_dataset_for_transforms_v2(peer, keys)
        return {OURS: partial(load, ours), "torchvision": partial(load, peer)}

    for index, draw in enumerate(sizes.draws(settings, "loading")):
        _, shape = sizes.draw_images(draw, settings.pixels / 30, 2 * settings.pixels)
        split, masks = (
            SyntheticSplit(folder / str(index), LOADED, shape),
            draw.choice([False, True]),
        )
        case = sizes.label(LOADED, shape, {"masks": masks})
        yield race("loading images", case, forwards(split, masks))


def scoring(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    """From a results file to the table of precisions, with the annotations already open."""

    def forwards(split: SyntheticSplit, kind: Kind) -> Forwards:
        results, dataset = split.write_results(kind == "segm"), load_dataset(split.root, "val")
        with redirect_stdout(io.StringIO()):
            truth = COCO(split.annotations)

        def ours() -> list[Any]:
            return [score_coco(dataset, read_results(results, dataset), kind).precision]

        def pycocotools() -> list[Any]:
            evaluator = COCOeval(truth, truth.loadRes(str(results)), kind)
            evaluator.evaluate()
            evaluator.accumulate()
            return [evaluator.eval["precision"]]

        return {OURS: ours, "pycocotools": pycocotools}

    for index, draw in enumerate(sizes.draws(settings, "scoring")):
        count, kind = _draw_count(draw, settings, MOST_SCORED), draw.choice(KINDS)
        split = SyntheticSplit(folder / str(index), count, COCO_SHAPE)
        yield race("scoring", f"{sizes.label(count, COCO_SHAPE)}, {kind}", forwards(split, kind))


def _draw_count(draw: sizes.Draw, settings: Settings, most: int) -> int:
    """A smaller `--image-size` shrinks the data sets too."""
    scale = settings.pixels / (Settings.image_size[0] * Settings.image_size[1])
    return max(2, round(most * scale / draw.between(1, 30)))


def race(work: str, case: str, forwards: Forwards) -> Benchmark:
    """The first peer is the oracle."""

    def contender(forward: Callable[[], list[Any]]) -> Contender:
        def quietly() -> list[torch.Tensor]:
            with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
                return [torch.as_tensor(output) for output in forward()]

        return Contender(quietly)

    contenders = {name: partial(contender, forward) for name, forward in forwards.items()}
    oracle = next(name for name in forwards if name != OURS)
    return Benchmark(
        work, case, contenders, oracle, ("forward",), False, tolerance=1e-5, can_capture=False
    )
