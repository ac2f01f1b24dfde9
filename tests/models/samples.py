"""Small data sets, written to disk in each layout, and a way to run the command line."""

import json
import math
import os
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from unihead_models.cli import main
from unihead_models.storage.weights import ModelCard

WIDTH, HEIGHT = 64, 48
CLASSES = ["cat", "dog"]
# For each image, its objects' labels and xyxy boxes.
OBJECTS = [
    [(0, [4, 6, 24, 30]), (1, [28, 10, 60, 44])],
    [(1, [8, 8, 40, 28])],
    [],
    [(0, [20, 12, 52, 40])],
    [(0, [2, 2, 22, 20]), (0, [34, 20, 62, 46])],
]


def picture(objects=(), size=(WIDTH, HEIGHT)):
    pixels = np.full((size[1], size[0], 3), 40, np.uint8)
    for label, (x0, y0, x1, y1) in objects:
        pixels[y0:y1, x0:x1, label % 3] = 230
    return Image.fromarray(pixels)


def write_images(folder, objects=OBJECTS):
    folder.mkdir(parents=True, exist_ok=True)
    for index, found in enumerate(objects):
        with (folder / f"im{index}.png").open("wb") as file:
            picture(found).save(file, "PNG")
            file.write(f"{folder.name}/{index}".encode())  # Equal files would count as one image.


def write_pixels(path, pixels, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def write_labels(file, names, objects=({"bbox": [8, 8, 32, 20]},), size=(WIDTH, HEIGHT), **more):
    """A COCO file in which each of the images has `objects`."""
    images = [
        {"id": n, "file_name": name, "width": size[0], "height": size[1]}
        for n, name in enumerate(names)
    ]
    found = [{"image_id": n, "category_id": 1, **o} for n in range(len(names)) for o in objects]
    document = {"images": images, "annotations": found, "categories": [{"id": 1, "name": "cat"}]}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document | more))
    return file


def coco_document(objects=OBJECTS, classes=CLASSES):
    flat = [(index, *found) for index, image in enumerate(objects) for found in image]
    return {
        "info": {},
        "licenses": [],
        "categories": [{"id": n, "name": name} for n, name in enumerate(classes, start=1)],
        "images": [
            {"id": index + 1, "file_name": f"im{index}.png", "width": WIDTH, "height": HEIGHT}
            for index in range(len(objects))
        ],
        "annotations": [
            {
                "id": number,
                "image_id": index + 1,
                "category_id": label + 1,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "area": (x1 - x0) * (y1 - y0),
                "iscrowd": 0,
                "segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]],
            }
            for number, (index, label, (x0, y0, x1, y1)) in enumerate(flat, start=1)
        ],
    }


def write_coco(root, document=None, splits=("train", "val"), objects=OBJECTS):
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for split in splits:
        write_images(root / split, objects)
        text = json.dumps(document or coco_document(objects), ensure_ascii=False)
        (root / "annotations" / f"instances_{split}.json").write_text(text, encoding="utf-8")
    return root


def voc_xml(index, objects=None, classes=CLASSES):
    body = "".join(
        f"<object><name>{escape(classes[label])}</name><difficult>0</difficult><bndbox>"
        f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for label, (x0, y0, x1, y1) in (OBJECTS[index] if objects is None else objects)
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>im{index}.png</filename>{size}{body}</annotation>"


def write_xml_files(folder, edit=str, objects=OBJECTS, classes=CLASSES):
    folder.mkdir(parents=True, exist_ok=True)
    for index, found in enumerate(objects):
        text = edit(voc_xml(index, found, classes))
        (folder / f"im{index}.xml").write_text(text, encoding="utf-8")


def write_voc(root, edit=str, splits=("train", "val"), objects=OBJECTS, classes=CLASSES):
    write_images(root / "JPEGImages", objects)
    write_xml_files(root / "Annotations", edit, objects, classes)
    (root / "ImageSets" / "Main").mkdir(parents=True)
    for split in splits:
        names = "".join(f"im{index}\n" for index in range(len(objects)))
        (root / "ImageSets" / "Main" / f"{split}.txt").write_text(names)
    return root


def write_yolo(root, polygons=False):
    for split in ("train", "val"):
        write_images(root / "images" / split)
        (root / "labels" / split).mkdir(parents=True)
        for index, found in enumerate(OBJECTS):
            lines = []
            for label, box in found:
                x0, y0, x1, y1 = np.divide(box, [WIDTH, HEIGHT] * 2)
                centred = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
                values = (x0, y0, x1, y0, x1, y1, x0, y1) if polygons else centred
                lines.append(" ".join(map(str, [label, *values])) + "\n")
            (root / "labels" / split / f"im{index}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog]\n")
    return root


def write_video(path, images, times=None, rotation=0):
    """A video of `images`, shown at `times` in milliseconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 10, time_base=Fraction(1, 1000))
        codec = stream.codec_context
        codec.width, codec.height = images[0].size
        codec.bit_rate = 2_000_000
        if rotation:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("this PyAV reads a rotation, but cannot write one")
            stream.set_display_rotation(rotation)
        for image, time in zip(images, times or range(0, 100 * len(images), 100), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def contents(dataset):
    """A data set's objects, in the form of `OBJECTS`."""
    targets = [target for _, target in dataset]
    return [list(zip(t["labels"].tolist(), t["boxes"].tolist(), strict=True)) for t in targets]


def real_data(name):
    folder = os.environ.get("UNIHEAD_TEST_DATA")
    if not folder:
        pytest.skip("UNIHEAD_TEST_DATA is not set")
    return Path(folder) / name


def tiny_training(data, out, *more, model="gfl_unihead_r18"):
    """The arguments of a run that takes seconds. Drop path makes it depend on the random state."""
    options = ["-o", "drop_path=0.1"]
    if "unihead" in model:
        options += ["-o", "num_dat=0", "-o", "num_cit=1"]
    recipe = ["--from-scratch", "--epochs", 3, "--batch-size", 2, "--image-size", HEIGHT, WIDTH]
    arguments = ["train", model, "--data", data, "--out", out, *options, *recipe, *more]
    return [str(argument) for argument in arguments]


def confident_model(name="gfl_unihead_r18", classes=CLASSES, **options):
    """An untrained detector that finds things everywhere, each with a score of its own."""
    torch.manual_seed(0)
    model = ModelCard(name, classes, (HEIGHT, WIDTH), options).build().eval()
    prior = math.log(0.01 / 0.99)
    for parameter in model.parameters():
        if torch.allclose(parameter, torch.tensor(prior), atol=1e-3):
            parameter.data.normal_(-0.5, 0.3)
    if name.startswith("gfl"):  # Its first boxes would all fill the image, and NMS would keep one.
        model.box_predictor.bias.data.copy_(-0.5 * torch.arange(17).repeat(4))
    return model


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def status_of(*arguments):
    """Run `unihead` in this process. Any exception but the exit would be a traceback."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def unihead(capsys, *arguments):
    capsys.readouterr()
    return Outcome(status_of(*arguments), *capsys.readouterr())
