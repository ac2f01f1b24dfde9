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
    write_labels,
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
    assert (len(train), len(val), stems(train) & stems(val)) == (3, 2, set())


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
    assert (len(train), len(val), stems(train) & stems(val)) == (15, 5, set())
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


def test_two_folders_of_xml_files_are_not_guessed_between(tmp_path):
    write_images(tmp_path / "images")
    write_xml_files(tmp_path / "first", objects=OBJECTS[:2])
    write_xml_files(tmp_path / "second")
    for path in (tmp_path, tmp_path / "images"):
        with pytest.raises(UserError, match=r"first.*second.*--data"):
            find_layout(path)
    assert contents(load_dataset(tmp_path / "second", "all")) == OBJECTS


@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_cvats_default_subset_is_an_undivided_data_set(tmp_path, write):
    train, val = find_layout(write(tmp_path, splits=["default"])).load_for_training()
    assert (len(train), len(val), stems(train) & stems(val)) == (3, 2, set())


@pytest.mark.parametrize("folder", ["val", "Valid", "images/validation"])
def test_validation_images_are_not_mistaken_for_their_training_namesakes(tmp_path, folder):
    write_coco(tmp_path, splits=["Train", "valid"])
    (tmp_path / "images").mkdir()
    (tmp_path / "valid").rename(tmp_path / folder)
    dataset = load_dataset(tmp_path, "val")
    assert (Path(dataset.files[0]).parent, dataset.problems()) == (tmp_path / folder, [])


def folder_of(dataset, root):
    return dataset.image_folder().relative_to(root).as_posix()


def make(root, labels, folders, name="im0.png"):
    for folder in folders:
        write_images(root / folder, OBJECTS[:1])
    return write_labels(root / labels, [name])


@pytest.mark.parametrize(
    ("labels", "folders"),
    [
        ("labels.json", ["photos", "masks"]),
        ("labels.json", [".", "backup"]),
        ("labels.json", ["data", "thumbnails"]),
        ("annotations/labels.json", ["images", "annotations"]),
        ("val.json", ["val", "train", "images"]),
        ("instances_val.json", ["photos", "train"]),
        ("annotations/instances_val.json", ["images", "val_masks", "train"]),
        ("annotations/instances_val.json", ["val2017", "train2017"]),
        ("annotations/instances_val.json", ["val/images", "train/images"]),
        ("annotations/instances_val.json", ["val_images", "val_masks"]),
        ("annotations/instances_val.json", ["val_v2", "val_seg"]),
        ("annotations/instances_val2017_small.json", ["val2017", "val2014"]),
    ],
)
def test_images_are_where_the_layout_puts_them(tmp_path, labels, folders):
    assert folder_of(load_dataset(make(tmp_path, labels, folders), "all"), tmp_path) == folders[0]


@pytest.mark.parametrize(
    ("labels", "folder", "name"),
    [
        ("annotations/instances_val.json", "train", "im0.png"),
        ("annotations/instances_val.json", "images/train", "im0.png"),
        ("annotations/instances_val.json", "other", "im0.png"),
        ("annotations/instances_val.json", "val_masks", "im0.png"),
        ("annotations/instances_val.json", "images", "val/im0.png"),
        ("annotations/instances_val2014.json", "val2017", "im0.png"),
        ("val.json", "train", "im0.png"),
        ("labels.json", "masks", "im0.png"),
        ("labels.json", "day", "night/im0.png"),
        ("labels.json", ".", "night/im0.png"),
    ],
)
def test_a_namesake_elsewhere_is_used_only_when_named(tmp_path, labels, folder, name):
    file = make(tmp_path, labels, [folder], name)
    with pytest.raises(UserError, match=r"im0\.png is not in .*--images DIR"):
        load_dataset(file, "all")
    assert folder_of(load_dataset(file, "all", images=tmp_path / folder), tmp_path) == folder


@pytest.mark.parametrize(
    ("labels", "folders"),
    [
        ("labels.json", ["day", "night"]),
        ("labels.json", [".", "images"]),
        ("annotations/instances_val.json", ["val", "images/val"]),
    ],
)
def test_two_folders_of_images_are_not_guessed_between(tmp_path, labels, folders):
    with pytest.raises(UserError, match=r"could be in .* or in .*--images DIR"):
        load_dataset(make(tmp_path, labels, folders), "all")


@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_the_given_folder_replaces_the_layouts(tmp_path, write):
    write(tmp_path / "set")
    write_images(tmp_path / "big")
    dataset = load_dataset(tmp_path / "set", "val", images=tmp_path / "big")
    assert (folder_of(dataset, tmp_path), contents(dataset)) == ("big", OBJECTS)


def test_the_given_folder_may_have_one_for_each_split(tmp_path):
    write_coco(tmp_path / "set")
    write_coco(tmp_path / "big")
    dataset = load_dataset(tmp_path / "set", "val", images=tmp_path / "big")
    assert folder_of(dataset, tmp_path) == "big/val"


def test_a_folders_own_labels_beat_its_neighbours(tmp_path):
    make(tmp_path / "mine", "labels.json", ["."])
    write_xml_files(tmp_path / "other")
    assert load_dataset(tmp_path / "mine", "all").format == "COCO"


def test_another_splits_xml_files_and_images_are_not_borrowed(tmp_path):
    for folder in ("train", "test"):
        write_images(tmp_path / folder)
    for folder in ("train", "val"):
        write_xml_files(tmp_path / folder)
    with pytest.raises(UserError, match="Found no data set"):
        find_layout(tmp_path / "test")
    for path, split in ((tmp_path, "val"), (tmp_path / "val", "all")):
        with pytest.raises(UserError, match=r"the image im0\.\* is not in"):
            load_dataset(path, split)


def test_two_kinds_of_labels_are_not_guessed_between(tmp_path):
    make(tmp_path, "labels.json", ["."])
    write_xml_files(tmp_path, objects=OBJECTS[:1])
    with pytest.raises(UserError, match=r"COCO.*Pascal VOC.*--format"):
        find_layout(tmp_path)
    for name in ("coco", "voc"):
        assert load_dataset(tmp_path, "all", format=name).format == name.upper()
    with pytest.raises(UserError, match="format is coco or voc or yolo, and got 'COCO'"):
        load_dataset(tmp_path, "all", format="COCO")


def test_other_json_and_xml_files_are_no_rivals(tmp_path):
    make(tmp_path / "coco", "labels.json", ["."])
    (tmp_path / "coco/annotations.xml").write_text("<annotations/>")
    write_voc(tmp_path / "voc")
    for name in ("coco", "voc"):
        (tmp_path / name / "results.json").write_text("[]")
        assert (
            find_layout(tmp_path / name).kind.split()[0] == {"coco": "COCO", "voc": "Pascal"}[name]
        )


def test_fiftyone(tmp_path):
    for split in ("train", "validation"):
        make(tmp_path / "coco" / split, "labels.json", ["data"])
        write_images(tmp_path / "voc" / split / "data")
        write_xml_files(tmp_path / "voc" / split / "labels")
    for name in ("coco", "voc"):
        assert (
            folder_of(load_dataset(tmp_path / name, "val"), tmp_path) == f"{name}/validation/data"
        )


def test_label_studio(tmp_path):
    make(tmp_path / "coco", "result.json", ["images"], "images/im0.png")
    write_images(tmp_path / "voc/images")
    write_xml_files(tmp_path / "voc/Annotations")
    for name in ("coco", "voc"):
        assert folder_of(load_dataset(tmp_path / name, "all"), tmp_path) == f"{name}/images"


def test_names_may_point_into_another_splits_folder(tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path / split)
    file = write_labels(
        tmp_path / "annotations/instances_val.json", ["train/im0.png", "val/im0.png"]
    )
    for images in (None, tmp_path):
        dataset = load_dataset(file, "val", images=images)
        assert [Path(dataset.files[index]).parent.name for index in (0, 1)] == ["train", "val"]


def test_a_mask_named_after_its_missing_image_is_not_the_image(tmp_path):
    make(tmp_path, "labels.json", ["."])
    (tmp_path / "im0.png").rename(tmp_path / "im0.png.png")
    with pytest.raises(UserError, match=r"im0\.png is not in"):
        load_dataset(tmp_path, "all")


def test_an_empty_image_folder_is_not_replaced_by_another(tmp_path):
    make(tmp_path, "labels.json", ["thumbnails"])
    (tmp_path / "images").mkdir()
    with pytest.raises(UserError, match=r"im0\.png is not in .*images"):
        load_dataset(tmp_path, "all")
