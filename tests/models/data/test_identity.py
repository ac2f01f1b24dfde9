"""Knowing images and data sets again: the held-out fifth, identities and fingerprints."""

import shutil

import numpy as np
import pytest

from tests.models.samples import (
    OBJECTS,
    coco_document,
    contents,
    picture,
    write_coco,
    write_labels,
    write_pixels,
    write_voc,
)
from unihead_models.data import find_layout, load_dataset


def undivided(root, names):
    for name in names:
        write_pixels(root / name, np.zeros((48, 64), np.uint8))
    return find_layout(write_labels(root / "labels.json", names))


def ids(dataset):
    return {dataset.ids[index] for index in range(len(dataset))}


@pytest.mark.parametrize("pattern", ["{}.png", "scene {}/rgb.png"])
def test_no_image_changes_sides_as_others_are_added(tmp_path, pattern):
    names = [pattern.format(index) for index in range(150)]
    rest, fifth = map(ids, undivided(tmp_path, names).load_for_training())
    assert 15 <= len(fifth) <= 45  # Three standard deviations.
    for count in (20, 21, 60):
        fewer = find_layout(write_labels(tmp_path / "labels.json", names[:count]))
        train, val = map(ids, fewer.load_for_training())
        assert train <= rest
        assert val <= fifth


@pytest.mark.parametrize("names", [["0.png", "1.png"], ["5.png", "im0.png"], ["a.png", "a.bmp"]])
def test_each_side_gets_an_image(tmp_path, names):
    assert list(map(len, undivided(tmp_path, names).load_for_training())) == [1, 1]


def with_corrected_labels(root):
    """Labels with each thing that is not read as it is written."""
    mask = {"iscrowd": 1, "segmentation": {"size": [64, 48], "counts": [64, 640, 37 * 64]}}
    objects = [
        {"bbox": [1, 0, 10, 64], "attributes": {}, **mask},
        {"bbox": [8, 8, 32, 20], "attributes": {"rotation": 30}},
        {"bbox": [5, 50, 9, 9], "attributes": {}, "ignore": 1},
    ]
    names = [f"im{index}.png" for index in range(20)]
    for name in names:
        write_pixels(root / name, np.zeros((48, 64), np.uint8), orientation=6)
    write_labels(root / "labels.json", names, objects)
    return root


@pytest.mark.parametrize(
    ("write", "fingerprints", "held_out"),
    [
        (
            with_corrected_labels,
            [
                "four fifths of all (cceac88f72bc3c6b)",
                "a fixed fifth held out of all (d375b0f1b95d5b99)",
            ],
            {0, 8, 12, 4},
        ),
        (
            lambda root: write_voc(root, splits=[]),
            [
                "four fifths of all (8cfa456faff572ac)",
                "a fixed fifth held out of all (c2569a57e298bd7c)",
            ],
            {"im0"},
        ),
    ],
)
def test_version_1_is_what_the_first_release_computed(tmp_path, write, fingerprints, held_out):
    train, val = find_layout(write(tmp_path)).load_for_training(version=1)
    assert [dataset.fingerprint(version=1) for dataset in (train, val)] == fingerprints
    assert ids(val) == held_out


def test_a_copy_is_the_same_data(tmp_path):
    copy = shutil.copytree(write_coco(tmp_path / "a"), tmp_path / "b", copy_function=shutil.copy)
    assert len({load_dataset(root, "val").fingerprint() for root in (tmp_path / "a", copy)}) == 1


def test_other_masks_or_pixels_are_other_data(tmp_path):
    document, seen = coco_document(), [load_dataset(write_coco(tmp_path), "val").fingerprint()]
    document["annotations"][0]["segmentation"][0][0] += 1
    seen.append(load_dataset(write_coco(tmp_path, document), "val").fingerprint())
    picture(OBJECTS[1]).save(tmp_path / "val/im2.png")
    seen.append(load_dataset(tmp_path, "val").fingerprint())
    assert len(set(seen)) == 3


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
def test_identity_follows_the_contents_and_not_the_name(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400), np.uint8)
    names = [f"{stem}.{suffix}" for stem in "abc"]
    for name in names[:2]:
        write_pixels(tmp_path / name, pixels)
    pixels[140:160, :20] = 0
    write_pixels(tmp_path / names[2], pixels)
    a, b, c = load_dataset(write_labels(tmp_path / "a.json", names), "all").identities()
    assert a == b != c


def test_a_subset_keeps_each_images_objects(tmp_path):
    dataset = load_dataset(write_coco(tmp_path), "val")
    subset = dataset.subset([1, 2, 4], "some")
    assert (contents(subset), ids(subset)) == ([OBJECTS[i] for i in (1, 2, 4)], {2, 3, 5})
    np.testing.assert_array_equal(subset[2][1]["masks"], dataset[4][1]["masks"])
    assert dataset.count_shared_images(subset) == 3
