"""Large data sets. Work is counted in function calls, which other load cannot disturb."""

import cProfile
import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import ExifTags, Image

from tests.models.samples import HEIGHT, OBJECTS, WIDTH, picture, voc_xml
from unihead_models.data import find_layout, load_dataset, survey
from unihead_models.data.loading import SimilarShapeSampler


def link_images(folder, count):
    folder.mkdir(parents=True)
    for index in range(count):
        if index % 1000 == 0:  # File systems limit the links to one file.
            picture().save(original := folder / f"im{index}.jpg")
        else:
            os.link(original, folder / f"im{index}.jpg")


def write_large_coco(root, images, objects):
    link_images(root / "train", images)
    outline = json.dumps([[round(8 + 0.61 * n, 2) for n in range(48)]])  # COCO's have 24 points.
    sections = {
        "categories": (f'{{"id":{n},"name":"class {n}"}}' for n in range(80)),
        "images": (
            f'{{"id":{n},"file_name":"im{n}.jpg","width":{WIDTH},"height":{HEIGHT}}}'
            for n in range(images)
        ),
        "annotations": (
            f'{{"id":{n},"image_id":{n * 7919 % images},"category_id":{n % 80},"iscrowd":0,'
            f'"area":310.5,"bbox":[{n % 30}.25,4.5,20.5,30.75],"segmentation":{outline}}}'
            for n in range(objects)
        ),
    }
    body = ",".join(f'"{name}":[{",".join(entries)}]' for name, entries in sections.items())
    (root / "annotations").mkdir()
    (root / "annotations" / "instances_train.json").write_text(f"{{{body}}}")
    return root


def write_large_voc(root, images):
    link_images(root, images)
    for index in range(images):
        (root / f"im{index}.xml").write_text(voc_xml(index, OBJECTS[0]))
    return root


def get_ready(root):
    """What `unihead train` does with the data before its first step."""
    train, val = find_layout(root).load_for_training()
    for dataset in (train, val):
        dataset.check_headers()
        dataset.fingerprint()
    train.problems()
    next(iter(SimilarShapeSampler(train.sizes, 16, seed=0)))
    return train, val


@pytest.mark.parametrize(
    "write",
    [write_large_voc, lambda root, n: write_large_coco(root, n, 7 * n)],
    ids=["VOC", "COCO"],
)
def test_ten_times_the_images_take_ten_times_the_work(tmp_path, write):
    calls = []
    for images in (100, 1000):
        root = write(tmp_path / str(images), images)
        with cProfile.Profile() as profile:
            get_ready(root)
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[1] <= 10 * calls[0]


def test_each_header_is_read_once_though_the_splits_share_a_rule(monkeypatch, tmp_path):
    write_large_coco(tmp_path, 10, 10)
    turned, exif = tmp_path / "train" / "im3.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    turned.unlink()
    picture().save(turned, exif=exif)
    monkeypatch.setattr(survey, "read_header", spy := Mock(wraps=survey.read_header))
    assert "EXIF rotation: 1," in load_dataset(tmp_path, "train").notes[-1]
    assert spy.call_count == 10


def private_bytes():
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(r"Private_Dirty:\s*(\d+)", rollup)[1])


def growth_of_a_worker(dataset):
    """The memory that a forked worker copies by reading every image's annotations."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def read(indices):
        for index in indices:
            dataset.files[index], dataset.target(index)
            for row in dataset.objects_of(index)[:1]:
                dataset.mask(row)

    def work():
        read(range(100))
        before = private_bytes()
        read(range(len(dataset)))
        results.put(private_bytes() - before)

    dataset.with_masks = False
    worker = context.Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    return results.get()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_copies_nothing_by_reading(tmp_path):
    dataset = load_dataset(write_large_coco(tmp_path, 3000, 22_000), "train")
    assert growth_of_a_worker(dataset) < 1 << 20  # As Python objects, they take 50 MB.


@pytest.mark.slow
def test_all_of_coco_is_ready_within_a_minute(tmp_path):
    write_large_coco(tmp_path, 118_000, 860_000)
    start = time.perf_counter()
    train, val = get_ready(tmp_path)
    seconds = time.perf_counter() - start
    growth = growth_of_a_worker(train)
    print(f"ready in {seconds:.1f} s; a worker grew by {growth:,} bytes")
    assert (len(train) + len(val), len(train.labels) + len(val.labels)) == (118_000, 860_000)
    assert seconds < 60
    assert growth < 1 << 20
