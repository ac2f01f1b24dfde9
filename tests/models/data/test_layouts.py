import json
import shutil
from pathlib import Path

import pytest

from tests.models.samples import (
    OBJECTS,
    coco_document,
    contents,
    write_coco,
    write_images,
    write_voc,
    write_xml_files,
)
from unihead_models.data import find_layout, load_dataset
from unihead_models.errors import UserError


def stems(dataset):
    return {Path(dataset.files[index]).stem for index in range(len(dataset))}


def test_coco_with_years(tmp_path):
    write_coco(tmp_path, splits=["train2017", "val2017"])
    (tmp_path / "annotations" / "captions_val2017.json").write_text("{}")
    train, val = find_layout(tmp_path).load_for_training()
    assert (train.name, val.name) == ("train2017", "val2017")
    assert Path(val.files[0]).parent.name == "val2017"
    assert contents(val) == OBJECTS


def test_two_years_are_not_guessed_between(tmp_path):
    write_coco(tmp_path, splits=["val2014", "val2017"])
    with pytest.raises(UserError, match="could be val2014 or val2017"):
        load_dataset(tmp_path, "val")
    assert len(load_dataset(tmp_path, "val2014")) == len(OBJECTS)


def test_test_dev_has_images_and_no_objects(tmp_path):
    write_images(tmp_path / "test2017")
    document = coco_document()
    del document["annotations"]
    (tmp_path / "annotations").mkdir()
    for split in ("test2017", "test-dev2017"):
        (tmp_path / "annotations" / f"image_info_{split}.json").write_text(json.dumps(document))
    assert load_dataset(tmp_path, "test").name == "test2017"
    assert contents(load_dataset(tmp_path, "test-dev")) == [[]] * len(OBJECTS)


def test_roboflow(tmp_path):
    for split in ("train", "valid", "test"):
        write_images(tmp_path / split)
        (tmp_path / split / "_annotations.coco.json").write_text(json.dumps(coco_document()))
    dataset = load_dataset(tmp_path, "val")
    assert (dataset.name, contents(dataset)) == ("valid", OBJECTS)


@pytest.mark.parametrize("images", [".", "images", "photos"])
def test_one_coco_file(tmp_path, images):
    write_images(tmp_path / images)
    (tmp_path / "labels.json").write_text(json.dumps(coco_document()))
    assert contents(load_dataset(tmp_path / "labels.json", "all")) == OBJECTS
    assert contents(load_dataset(tmp_path, "all")) == OBJECTS


def test_a_split_file_named_directly_is_not_validated_on_itself(tmp_path):
    file = write_coco(tmp_path) / "annotations" / "instances_val.json"
    assert contents(load_dataset(file, "val")) == OBJECTS
    train, val = find_layout(file).load_for_training()
    assert (len(train), len(val), stems(train) & stems(val)) == (4, 1, set())


def test_voc_07_plus_12(tmp_path):
    write_voc(tmp_path / "VOCdevkit" / "VOC2007", splits=["trainval", "test"])
    write_voc(tmp_path / "VOCdevkit" / "VOC2012", splits=["trainval"], objects=OBJECTS[:2])
    for path in (tmp_path, tmp_path / "VOCdevkit"):
        train, val = find_layout(path).load_for_training()
        assert (contents(train), contents(val)) == (OBJECTS + OBJECTS[:2], OBJECTS)


@pytest.mark.parametrize(
    ("images", "xml", "given"),
    [
        ("data", "data", "data"),
        ("images", "labels", "."),
        ("images", "labels", "images"),
        ("images", "labels", "labels"),
        (".", "xml", "."),
    ],
)
def test_a_plain_folder_holds_out_a_fixed_fifth(tmp_path, images, xml, given):
    for root in (tmp_path / "here", tmp_path / "there"):
        write_images(root / images, OBJECTS * 4)
        write_xml_files(root / xml, objects=OBJECTS * 4)
    train, val = find_layout(tmp_path / "here" / given).load_for_training()
    assert (len(train), len(val), stems(train) & stems(val)) == (16, 4, set())
    assert "fifth" in val.name
    assert stems(load_dataset(tmp_path / "there" / given, "val")) == stems(val)


def test_masks_with_the_images_stems_are_not_taken_for_them(tmp_path):
    write_images(tmp_path / "images")
    shutil.copytree(tmp_path / "images", tmp_path / "bitmaps")
    write_xml_files(tmp_path / "labels")
    assert Path(load_dataset(tmp_path, "all").files[0]).parent.name == "images"


def test_images_without_xml_files_are_reported(tmp_path):
    write_images(tmp_path)
    write_xml_files(tmp_path, objects=OBJECTS[:2])
    assert "3, such as im2.png" in load_dataset(tmp_path, "train").problems()[0]


def test_voc_in_a_folder_for_each_split(tmp_path):
    for split in ("train", "valid"):
        write_images(tmp_path / split)
        write_xml_files(tmp_path / split)
    assert [dataset.name for dataset in find_layout(tmp_path).load_for_training()] == [
        "train",
        "valid",
    ]


def test_the_test_split_is_never_validated_on_unasked(tmp_path):
    layout = find_layout(write_voc(tmp_path, splits=["train", "test"]))
    assert layout.load_for_training()[1].name == "a fixed fifth held out of train"
    assert layout.load_for_training(val_split="test")[1].name == "test"


def test_errors_say_what_was_found(tmp_path):
    with pytest.raises(UserError, match="Found no data set"):
        find_layout(tmp_path)
    with pytest.raises(UserError, match="does not exist"):
        find_layout(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"no split 'tset'.*splits train, val"):
        load_dataset(write_voc(tmp_path), "tset")


def test_voc_in_two_subfolders_for_each_split(tmp_path):
    for split, objects in (("train", OBJECTS), ("val", OBJECTS[:2])):
        write_images(tmp_path / split / "images", objects)
        write_xml_files(tmp_path / split / "labels", objects=objects)
    assert list(map(contents, find_layout(tmp_path).load_for_training())) == [OBJECTS, OBJECTS[:2]]


def test_xml_folders_that_are_passed_over_are_mentioned(tmp_path):
    write_images(tmp_path / "images")
    write_xml_files(tmp_path / "first", objects=OBJECTS[:2])
    write_xml_files(tmp_path / "second")
    assert "of 2 folders with XML files, only second" in str(find_layout(tmp_path))


@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_cvats_default_subset_is_an_undivided_data_set(tmp_path, write):
    train, val = find_layout(write(tmp_path, splits=["default"])).load_for_training()
    assert (len(train), len(val), stems(train) & stems(val)) == (4, 1, set())


@pytest.mark.parametrize("folder", ["val", "Valid", "images/validation"])
def test_validation_images_are_not_mistaken_for_their_training_namesakes(tmp_path, folder):
    write_coco(tmp_path, splits=["Train", "valid"])
    (tmp_path / "images").mkdir()
    (tmp_path / "valid").rename(tmp_path / folder)
    dataset = load_dataset(tmp_path, "val")
    assert (Path(dataset.files[0]).parent, dataset.problems()) == (tmp_path / folder, [])


def test_a_guess_among_folders_of_namesakes_is_reported(tmp_path):
    write_images(tmp_path / "a few", OBJECTS[:1])
    write_images(tmp_path / "masks")
    write_images(tmp_path / "photos")
    (tmp_path / "labels.json").write_text(json.dumps(coco_document()))
    dataset = load_dataset(tmp_path, "all")
    assert Path(dataset.files[0]).parent.name == "photos"
    assert "masks has files of the same names" in dataset.problems()[0]
