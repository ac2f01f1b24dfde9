"""Writes a data set of random objects, a results file for it, and a video."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from pycocotools import mask as mask_utils

from benchmarks.harness.inputs import Shape
from benchmarks.harness.targets import CLASSES, OBJECTS_PER_IMAGE, random_target
from unihead_models.evaluation.coco import to_xywh
from unihead_models.parts.postprocess import DETECTIONS_PER_IMAGE

_CORNERS = 24  # of a polygon, about as in COCO

Entry = dict[str, Any]


class SyntheticSplit:
    """One split, in COCO's layout. Its image files are all links to one JPEG."""

    def __init__(self, root: Path, count: int, shape: Shape, name: str = "val") -> None:
        self.root, self.shape = root, shape
        self.images = root / name
        self.annotations = root / "annotations" / f"instances_{name}.json"
        for folder in (self.images, self.annotations.parent):
            folder.mkdir(parents=True, exist_ok=True)
        files = [self.images / f"{index:06}.jpg" for index in range(count)]
        photograph(shape).save(files[0], quality=90)
        for file in files[1:]:
            file.hardlink_to(files[0])

        images = [
            {"id": n, "file_name": file.name, "height": shape[0], "width": shape[1]}
            for n, file in enumerate(files, start=1)
        ]
        self._objects = self._entries(count, OBJECTS_PER_IMAGE)
        document = {
            "info": {},
            "images": images,
            "annotations": [{"id": n, **entry} for n, entry in enumerate(self._objects, start=1)],
            "categories": [{"id": n, "name": f"class {n}"} for n in range(1, CLASSES + 1)],
        }
        self.annotations.write_text(json.dumps(document))

    def _entries(self, images: int, each: int) -> list[Entry]:
        target = random_target(self.shape, images * each, torch.device("cpu"))
        boxes = to_xywh(target["boxes"].double().numpy()).round(2)
        angles = np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)
        circle = (1 + np.stack([np.cos(angles), np.sin(angles)], axis=1)) / 2
        outlines = (boxes[:, None, :2] + boxes[:, None, 2:] * circle).round(2)
        return [
            {
                "image_id": row // each + 1,
                "category_id": label + 1,
                "bbox": boxes[row].tolist(),
                "area": boxes[row, 2] * boxes[row, 3],
                "iscrowd": 0,
                "segmentation": [outlines[row].ravel().tolist()],
            }
            for row, label in enumerate(target["labels"].tolist())
        ]

    def _labelled_images(self) -> Iterator[tuple[Path, list[Entry]]]:
        for index, file in enumerate(sorted(self.images.iterdir())):
            yield file, self._objects[index * OBJECTS_PER_IMAGE : (index + 1) * OBJECTS_PER_IMAGE]

    def write_voc(self, root: Path) -> None:
        """The same objects, in Pascal VOC's layout."""
        height, width = self.shape
        for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
            (root / folder).mkdir(parents=True)
        stems = []
        for file, entries in self._labelled_images():
            (root / "JPEGImages" / file.name).hardlink_to(file)
            objects = "".join(
                f"<object><name>class {entry['category_id']}</name><bndbox>"
                + "".join(f"<{side}>{x}</{side}>" for side, x in _voc_box(*entry["bbox"]).items())
                + "</bndbox></object>"
                for entry in entries
            )
            size = f"<size><width>{width}</width><height>{height}</height></size>"
            text = f"<annotation><filename>{file.name}</filename>{size}{objects}</annotation>"
            (root / "Annotations" / f"{file.stem}.xml").write_text(text)
            stems.append(file.stem)
        (root / "ImageSets/Main/val.txt").write_text("\n".join(stems))

    def write_yolo(self, root: Path) -> None:
        """The same objects, in YOLO's layout."""
        scale = np.tile(self.shape[::-1], 2)
        for folder in ("images/val", "labels/val"):
            (root / folder).mkdir(parents=True)
        for file, entries in self._labelled_images():
            (root / "images/val" / file.name).hardlink_to(file)
            boxes = np.array([entry["bbox"] for entry in entries])
            boxes[:, :2] += boxes[:, 2:] / 2
            rows = np.column_stack([[entry["category_id"] - 1 for entry in entries], boxes / scale])
            np.savetxt(root / "labels/val" / f"{file.stem}.txt", rows, ["%d", *["%.6f"] * 4])
        names = [f"class {n}" for n in range(1, CLASSES + 1)]
        (root / "data.yaml").write_text(f"val: images/val\nnames: {json.dumps(names)}\n")

    def write_results(self, with_masks: bool) -> Path:
        """Every second object is found, among many false detections."""
        images = len(self._objects) // OBJECTS_PER_IMAGE
        false = self._entries(images, DETECTIONS_PER_IMAGE - OBJECTS_PER_IMAGE)
        entries, results = [*self._objects[::2], *false], []
        for entry, score in zip(entries, torch.rand(len(entries)).tolist(), strict=True):
            result = {name: entry[name] for name in ("image_id", "category_id")}
            if with_masks:
                (mask,) = mask_utils.frPyObjects(entry["segmentation"], *self.shape)
                result["segmentation"] = mask | {"counts": mask["counts"].decode()}
            else:
                result["bbox"] = entry["bbox"]
            results.append(result | {"score": score})
        path = self.root / "results.json"
        path.write_text(json.dumps(results))
        return path


def _voc_box(x: float, y: float, width: float, height: float) -> dict[str, int]:
    corners = map(round, (x + 1, y + 1, x + width, y + height))
    return dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))


def write_video(path: Path, frames: Iterable[Image.Image]) -> None:
    """H.264, as `unihead predict` writes it. The sides must be even."""
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("h264", 25, {"preset": "veryfast"})
        for frame in frames:
            if not stream.codec_context.is_open:
                stream.codec_context.width, stream.codec_context.height = frame.size
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))


def photograph(shape: Shape) -> Image.Image:
    """Enlarged noise, which compresses about as well as a photograph does."""
    noise = torch.randint(256, (shape[0] // 8, shape[1] // 8, 3), dtype=torch.uint8)
    return Image.fromarray(noise.numpy()).resize(shape[::-1])
