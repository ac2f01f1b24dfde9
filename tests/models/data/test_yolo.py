import shutil

import numpy as np
import pytest

from tests.models.samples import (
    CLASSES,
    OBJECTS,
    contents,
    picture,
    write_coco,
    write_images,
    write_pixels,
    write_yolo,
)
from unihead_models.data import find_layout, load_dataset
from unihead_models.errors import UserError

NAMES = "names: [cat, dog]\n"


def assert_clean(path, split="val", **options):
    dataset = load_dataset(path, split, **options)
    rounded = [[(n, np.round(box, 3).tolist()) for n, box in own] for own in contents(dataset)]
    assert (dataset.classes, rounded) == (CLASSES, OBJECTS)
    return dataset


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nval: images/val\ntest:\nnames:\n  1: dog\n  0: ' cat'\n",
        "\ufeffnc: 2\r\ntrain: images\\train\r\nvalid: ./images/val/\r\n" + NAMES,
        "path: ../datasets/gone\ntrain: images/train\nval: [images/val, images/val]\n" + NAMES,
        "path: images\ntrain: train\nval: val\n" + NAMES,
        "train: ../images/train\nval: ../images/val\n" + NAMES,
        "train: /content/set/images/train\nval: C:\\set\\images\\val\n" + NAMES,
    ],
)
def test_ways_of_writing_the_description(tmp_path, text):
    (file := write_yolo(tmp_path / "set") / "data.yaml").write_text(text, encoding="utf-8")
    for path in (file, file.parent):
        assert assert_clean(path).image_folder() == tmp_path / "set" / "images" / "val"


@pytest.mark.parametrize(
    "form", ["./images/val/{}", "data/images/val/{}", "D:\\x\\images\\val\\{}"]
)
def test_lists_of_images(tmp_path, form):
    lines = [form.format(f"im{n}.png") for n in reversed(range(len(OBJECTS)))]
    (write_yolo(tmp_path) / "val.txt").write_text("\r\n\r\n".join(lines))
    (tmp_path / "data.yaml").write_text("train: images/train\nval: val.txt\n" + NAMES)
    assert_clean(tmp_path)
    (tmp_path / "images" / "val" / "im4.png").unlink()
    with pytest.raises(UserError, match=r"val\.txt, line 1: the image .*im4\.png is not in"):
        load_dataset(tmp_path, "val")


def test_roboflows_parent_folder_never_reaches_a_neighbour(tmp_path):
    root = write_yolo(tmp_path / "set")
    (root / "train").mkdir()
    for kind in ("images", "labels"):
        (root / kind / "train").rename(root / "train" / kind)
    write_images(tmp_path / "train" / "images", OBJECTS[:1])
    text = "train: ../train/images\nval: ../valid/images\n" + NAMES
    (root / "data.yaml").write_text(text)
    with pytest.raises(UserError, match=r"could be .* Choose with --images"):
        load_dataset(root, "train")
    assert_clean(root, "train", images=root)
    (root / "data.yaml").write_text(text + "roboflow:\n  version: 1\n")
    assert_clean(root, "train")
    assert find_layout(root).load("val").part == "fifth"


def test_images_that_are_elsewhere(tmp_path):
    (write_yolo(tmp_path / "set") / "images").rename(tmp_path / "photos")
    with pytest.raises(UserError, match="pass --images DIR"):
        load_dataset(tmp_path / "set", "val")
    assert_clean(tmp_path / "set", images=tmp_path / "photos")


def test_labels_beside_their_images_under_a_folder_named_images(tmp_path):
    root = write_yolo(tmp_path / "images" / "set")
    for kind in ("images", "labels"):
        shutil.copytree(root / kind / "val", root / "own", dirs_exist_ok=True)
    (root / "own" / "classes.txt").write_text("cat\ndog\n")
    (root / "data.yaml").write_text("val: own\n" + NAMES)
    assert_clean(root)


def test_untidy_and_missing_label_files(tmp_path):
    for file in (write_yolo(tmp_path) / "labels" / "val").iterdir():
        lines = [f" {line[0]}.0\t{line[1:]} " for line in file.read_text().splitlines()]
        file.unlink()
        if lines:
            file.with_suffix(".TXT").write_text("\ufeff" + "\r\n\r\n".join(lines), encoding="utf-8")
    assert "no label file, read as empty: 1, such as im2.png" in assert_clean(tmp_path).notes[0]


def test_names_stay_text_and_keep_their_numbers(tmp_path):
    text = "val: images/val\nnames: {0: no, 1: 007, 5: null}"
    (write_yolo(tmp_path) / "data.yaml").write_text(text)
    dataset = load_dataset(tmp_path, "val")
    assert (dataset.classes, dataset.categories) == (
        ["no", "007", "null"],
        [(0, 0), (1, 1), (5, 2)],
    )


def test_polygons_give_the_masks_that_coco_does(tmp_path):
    ours = assert_clean(write_yolo(tmp_path / "yolo", polygons=True))
    theirs = load_dataset(write_coco(tmp_path / "coco"), "val")
    for index in range(len(OBJECTS)):
        assert ours.target(index)["masks"].equal(theirs.target(index)["masks"])


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    with (write_yolo(tmp_path) / "data.yaml").open("a") as file:
        file.write("kpt_shape: [2, 3]\n")
    for file in (tmp_path / "labels" / "val").iterdir():
        file.write_text(file.read_text().replace("\n", " 0.1 0.1 2 0.9 0.9 2\n"))
    assert not assert_clean(tmp_path).has_masks


@pytest.mark.parametrize(
    ("orientation", "box"), [(None, [0, 0, 24, 16]), ("stored", [0, 0, 32, 12])]
)
def test_fractions_are_of_the_photo_as_it_is_read(tmp_path, orientation, box):
    write_yolo(tmp_path)
    write_pixels(tmp_path / "images" / "val" / "im0.png", np.asarray(picture()), orientation=6)
    (tmp_path / "labels" / "val" / "im0.txt").write_text("0 .25 .125 .5 .25\n1 .5 .5 0 .2")
    dataset = load_dataset(tmp_path, "val", orientation=orientation)
    assert dataset.target(0)["boxes"].tolist() == [box]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/val/im1.txt", "\n2 .5 .5 .1 .1", r"im1\.txt, line 2: its class is 2"),
        ("labels/val/im1.txt", "0.5 .5 .5 .1 .1", "its class is 0.5"),
        ("labels/val/im1.txt", "0 .5 .5 .1 .1 .9", "5 numbers after its class"),
        ("labels/val/im1.txt", "0 0,5 0,5 0,1 0,1", "'0,5'"),
        ("labels/val/im1.txt", "0 nan .5 .1 .1", "'nan'"),
        ("labels/val/im1.txt", "0 32 24 10 10", "look like pixels"),
        ("labels/val/im9.txt", "0 .5 .5 .1 .1", r"im9\.txt labels an image"),
        ("images/val/im1.jpg", "", r"im1\.txt could label"),
        ("data.yaml", "names: [cat", "not valid YAML"),
        ("data.yaml", "val: images/val", "needs `names`"),
        ("data.yaml", "val: images/val\nnc: 3\n" + NAMES, "`nc` is 3, but `names` has 2"),
        ("data.yaml", "val: images/val\nnames: [[a], b]", "a list or a map where text"),
        ("data.yaml", "val: /gone/val/images\n" + NAMES, "which is not in"),
    ],
)
def test_a_fault_is_named(tmp_path, file, text, message):
    (write_yolo(tmp_path) / file).write_text(text)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path, "val")


def test_two_kinds_of_labels_need_a_choice(tmp_path):
    write_coco(write_yolo(tmp_path))
    with pytest.raises(UserError, match=r"COCO .* or YOLO .*--format"):
        load_dataset(tmp_path, "val")
    assert assert_clean(tmp_path, format="yolo").format == "YOLO"
