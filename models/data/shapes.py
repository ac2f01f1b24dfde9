"""A generated data set of coloured shapes, for a first run with no data of one's own."""

import io
import math
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw

from unihead_models.common.files import write_bytes, write_json

SIDE = 128
_CORNERS = {"circle": 32, "square": 4, "triangle": 3}


def write_shapes(folder: Path, train: int = 160, val: int = 32) -> None:
    """Write a COCO data set with boxes and masks. It is the same every time."""
    categories = [{"id": n, "name": name} for n, name in enumerate(_CORNERS, start=1)]
    for split, count in (("train", train), ("val", val)):
        images, annotations = [], []
        for index in range(count):
            image, objects = draw_shapes(Random(f"{split} {index}"))
            name, contents = f"{index:04}.png", io.BytesIO()
            image.save(contents, "PNG")
            write_bytes(folder / split / name, contents.getvalue())
            images.append({"id": index, "file_name": name, "width": SIDE, "height": SIDE})
            annotations += [{"image_id": index, **found} for found in objects]
        annotations = [{"id": n, **found} for n, found in enumerate(annotations, start=1)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_json(folder / "annotations" / f"instances_{split}.json", document)


def draw_shapes(random: Random) -> tuple[Image.Image, list[dict[str, Any]]]:
    """Draw two to four shapes, each in its own quarter, and return their COCO annotations."""

    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(random.randint(low, high) for _ in "RGB")

    image = Image.new("RGB", (SIDE, SIDE), colour(0, 70))
    cell = SIDE // 2
    objects = []
    for quarter in random.sample(range(4), random.randint(2, 4)):
        category, corners = random.choice(list(enumerate(_CORNERS.values(), start=1)))
        radius = random.uniform(0.28, 0.48) * cell
        x, y = (cell * n + random.uniform(radius, cell - radius) for n in divmod(quarter, 2))
        angles = [math.pi * (2 * corner + 1) / corners for corner in range(corners)]
        xs = [round(x + radius * math.sin(angle), 1) for angle in angles]
        ys = [round(y + radius * math.cos(angle), 1) for angle in angles]
        outline = [value for point in zip(xs, ys, strict=True) for value in point]
        ImageDraw.Draw(image).polygon(outline, fill=colour(110, 255))
        bbox = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
        objects.append({"category_id": category, "bbox": bbox, "segmentation": [outline]})
    return image, objects
