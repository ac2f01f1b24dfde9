"""A training batch from each format with each augmentation, against torchvision's transforms.

The two draw other random numbers, so only the count of images is compared.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, get_args

import numpy as np
import torch
from lxml import etree
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection
from torchvision.transforms import v2

from benchmarks.harness import OURS, Benchmark, Settings, sizes
from benchmarks.suites.pipeline.data import LOADED, race
from benchmarks.suites.pipeline.synthetic import SyntheticSplit
from unihead_models.common.choices import Strength
from unihead_models.data import load_dataset
from unihead_models.data.loading import _Batches
from unihead_models.data.transforms import Augmentation
from unihead_models.data.variation import Variation

Sample = tuple[Image.Image, Any]  # An image, and its xyxy boxes.
Read = Callable[[int], Sample]
_EPOCHS = 100  # Enough that every image is changed.


def augmenting(settings: Settings, folder: Path) -> Iterator[Benchmark]:
    for index, draw in enumerate(sizes.draws(settings, "augmenting", share=1 / 2)):
        pixels = settings.pixels * draw.between(0.5, 2) / (1, 15)[index % 2]
        _, shape = sizes.draw_images(draw, pixels, pixels)
        split = SyntheticSplit(folder / f"coco{index}", LOADED, shape)
        split.write_voc(voc := folder / f"voc{index}")
        split.write_yolo(yolo := folder / f"yolo{index}")
        formats = {
            "COCO": (split.root, _coco(split)),
            "VOC": (voc, partial(_voc, voc)),
            "YOLO": (yolo, partial(_yolo, yolo)),
        }
        size = round(0.8 * min(shape)), max(shape)
        for (name, (root, read)), strength in itertools.product(
            formats.items(), get_args(Strength)
        ):
            variation = Variation.of(strength, _EPOCHS)
            forwards = {
                OURS: _ours(root, size, variation),
                "torchvision": _torchvision(read, size, variation),
            }
            yield race(f"augmenting, {strength}", f"{name}, {sizes.label(LOADED, shape)}", forwards)


def _ours(
    root: Path, size: tuple[int, int], variation: Variation | None
) -> Callable[[], list[Any]]:
    dataset = load_dataset(root, "val")
    dataset.with_masks = False
    batches = _Batches(dataset, size, Augmentation(size), variation)
    return lambda: [len(batches[[(index, index, 0) for index in range(LOADED)]].images)]


def _torchvision(
    read: Read, size: tuple[int, int], variation: Variation | None
) -> Callable[[], list[Any]]:
    """It has no mosaic, so that is four crops side by side."""
    short, long = size
    plain = v2.Compose([v2.Resize(short, max_size=long + 1), v2.RandomHorizontalFlip()])

    def sample(index: int) -> dict[str, Any]:
        image, boxes = read(index)
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.size[::-1])
        return {"image": v2.functional.to_image(image), "boxes": boxes, "labels": boxes[:, 0]}

    def varied(index: int, random: Random, change: Variation) -> Any:
        across = 2 if random.random() < change.mosaic else 1
        first = sample(index)
        height, width = (
            round(x * short / min(first["image"].shape[1:])) for x in first["image"].shape[1:]
        )
        tile = v2.Compose(
            [
                v2.ScaleJitter((height, width), (1 / change.zoom, change.zoom)),
                v2.RandomHorizontalFlip(),
                v2.RandomCrop((height // across, width // across), pad_if_needed=True),
                v2.SanitizeBoundingBoxes(),
            ]
        )
        others = (sample(random.randrange(LOADED)) for _ in range(across**2 - 1))
        tiles = [tile(x)["image"] for x in (first, *others)]
        rows = [
            torch.cat(tiles[start : start + across], 2) for start in range(0, len(tiles), across)
        ]
        return v2.ColorJitter(*[change.colour] * 3, change.hue)(torch.cat(rows, 1))

    def batch() -> list[Any]:
        torch.manual_seed(0)
        images = [
            varied(index, Random(index), variation) if variation else plain(sample(index))
            for index in range(LOADED)
        ]
        return [len(images)]

    return batch


def _coco(split: SyntheticSplit) -> Read:
    dataset = CocoDetection(split.images, str(split.annotations))

    def read(index: int) -> Sample:
        image, entries = dataset[index]
        return image, [[x, y, x + w, y + h] for x, y, w, h in (e["bbox"] for e in entries)]

    return read


def _voc(root: Path, index: int) -> Sample:
    tree = etree.parse(root / f"Annotations/{index:06}.xml")
    boxes = [[float(side.text) for side in box] for box in tree.iter("bndbox")]
    return Image.open(root / f"JPEGImages/{index:06}.jpg").convert("RGB"), boxes


def _yolo(root: Path, index: int) -> Sample:
    image = Image.open(root / f"images/val/{index:06}.jpg").convert("RGB")
    rows = np.loadtxt(root / f"labels/val/{index:06}.txt")[:, 1:] * np.tile(image.size, 2)
    return image, np.hstack([rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2])
