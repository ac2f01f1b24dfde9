import json

import numpy as np
import pytest
import torch
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO

from tests.models.samples import (
    CLASSES,
    HEIGHT,
    OBJECTS,
    WIDTH,
    coco_document,
    contents,
    real_data,
    write_coco,
)
from unihead_models.data import load_dataset
from unihead_models.errors import UserError


def load(tmp_path, document):
    return load_dataset(write_coco(tmp_path, document, ["train"]), "train")


def renumber(document, image_id, category_id):
    for image in document["images"]:
        image["id"] = image_id(image["id"])
    for category in document["categories"]:
        category["id"] = category_id(category["id"])
    for entry in document["annotations"]:
        entry.update(
            image_id=image_id(entry["image_id"]), category_id=category_id(entry["category_id"])
        )
    return document


ID_SCHEMES = {
    "sparse": (lambda n: 1000 * n**2, lambda n: 7 * n),
    "from zero": (lambda n: n - 1, lambda n: n - 1),
    "falling images": (lambda n: 9 - n, int),
    "digits as text": (str, lambda n: str(n + 8)),  # "10" must follow "9"
    "words": (lambda n: f"photo-{n}", lambda n: f"c{n + 8}"),
}


def test_an_item_is_an_image_and_its_target(tmp_path):
    dataset = load(tmp_path, coco_document())
    image, target = dataset[0]
    assert dataset.classes == CLASSES
    assert (image.shape, image.dtype) == ((3, HEIGHT, WIDTH), torch.float32)
    assert (image[:, 10, 10] * 255).round().tolist() == [230, 40, 40]
    assert (target["boxes"].dtype, target["labels"].dtype) == (torch.float32, torch.int64)
    assert contents(dataset) == OBJECTS
    assert dataset[-1][1]["labels"].tolist() == [0, 0]
    assert dataset[2][1]["boxes"].shape == (0, 4)
    assert dataset[2][1]["masks"].shape == (0, HEIGHT, WIDTH)


@pytest.mark.parametrize("scheme", ID_SCHEMES)
def test_ids_of_any_kind_and_order(tmp_path, scheme):
    document = renumber(coco_document(), *ID_SCHEMES[scheme])
    document["images"].reverse()
    document["categories"].reverse()
    dataset = load(tmp_path, document)
    assert (dataset.classes, contents(dataset)) == (CLASSES, OBJECTS)


def test_optional_fields_may_be_absent(tmp_path):
    document = coco_document()
    del document["info"], document["licenses"]
    for image in document["images"]:
        del image["width"], image["height"]
    for entry in document["annotations"]:
        del entry["id"], entry["iscrowd"], entry["area"], entry["segmentation"]
    assert contents(load(tmp_path, document)) == OBJECTS


def test_numbers_may_be_text(tmp_path):
    document = json.loads(json.dumps(coco_document()), parse_int=str)
    document["annotations"][0].update(image_id=1.0, iscrowd="false")
    dataset = load(tmp_path, document)
    assert contents(dataset) == OBJECTS
    assert dataset[1][1]["masks"].sum() == 32 * 20


def test_categories_of_one_name_are_one_class(tmp_path):
    document = coco_document()
    document["categories"].insert(0, {"id": 0, "name": "cat"})  # Roboflow's parent category
    dataset = load(tmp_path, document)
    assert (dataset.classes, contents(dataset)) == (CLASSES, OBJECTS)


def test_a_byte_order_mark_and_any_script(tmp_path):
    write_coco(tmp_path, coco_document(classes=["猫 cafe\u0301", "собака"]), ["train"])
    file = tmp_path / "annotations" / "instances_train.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    assert load_dataset(tmp_path, "train").classes == ["猫 caf\u00e9", "собака"]


@pytest.mark.parametrize(
    ("on_disk", "in_file"),
    [
        ("im0 copy (2).png", "im0 copy (2).png"),
        ("im0/a.png", "im0\\a.png"),
        ("im0/a.png", "IM0\\a.png"),
        ("im0.png", f"/{'too long to look up ' * 20}/im0.png"),
        ("im0.png", "images/im0.png"),
        ("im0.png", "export/train/im0.png"),
        ("im0.png", "https://example.com/photos/im0.png"),
        ("im0/a.png", "/home/me/im0/a.png"),
        ("im0.PNG", "im0.PNG"),
        ("im0.PNG", "im0.png"),
        ("im0.png", "C:\\Users\\me\\photos\\im0.png"),
        ("im0e\u0301.png", "im0\u00e9.png"),
    ],
)
def test_file_names_as_other_systems_write_them(tmp_path, on_disk, in_file):
    document = coco_document()
    document["images"][0]["file_name"] = in_file
    write_coco(tmp_path, document, ["train"])
    (tmp_path / "train" / on_disk).parent.mkdir(exist_ok=True)
    (tmp_path / "train" / "im0.png").rename(tmp_path / "train" / on_disk)
    assert contents(load_dataset(tmp_path, "train")) == OBJECTS


def test_a_missing_image_does_not_pass_for_its_namesake(tmp_path):
    document = coco_document()
    document["images"][1]["file_name"] = "/night/im0.png"
    with pytest.raises(UserError, match=r"im0\.png and /night/im0\.png would both be read from"):
        load_dataset(write_coco(tmp_path, document), "train")


def test_boxes_in_fractions_of_the_image_are_questioned(tmp_path):
    document = coco_document()
    for entry in document["annotations"]:
        entry["bbox"] = [value / 64 for value in entry["bbox"]]
    dataset = load(tmp_path, document)
    (problem,) = dataset.problems()
    assert "fractions" in problem
    with pytest.raises(UserError, match="fractions"):
        dataset.require_objects()


@pytest.mark.parametrize("mark", ["iscrowd", "ignore"])
def test_marked_objects_are_counted_and_not_trained_on(tmp_path, mark):
    document = coco_document()
    document["annotations"][0][mark] = 1
    dataset = load(tmp_path, document)
    assert contents(dataset) == [OBJECTS[0][1:], *OBJECTS[1:]]
    assert dataset.problems() == [f"Objects left out of training: 1 marked {mark}."]
    dataset.require_objects()

    for entry in document["annotations"]:
        entry[mark] = 1
    with pytest.raises(UserError, match=f"nothing to train on.*6 marked {mark}"):
        load(tmp_path, document).require_objects()


def with_a_crowd_mask(attributes):
    document = coco_document()
    for entry in document["annotations"][:attributes]:
        entry["attributes"] = {"occluded": False, "rotation": 0.0}
    runs = [HEIGHT * 4, HEIGHT * 20, HEIGHT * 40]
    document["annotations"][0].update(
        iscrowd=1, segmentation={"size": [HEIGHT, WIDTH], "counts": runs}
    )
    return document


def test_cvats_painted_masks_are_objects(tmp_path):
    document = with_a_crowd_mask(attributes=6)
    document["annotations"][0]["attributes"]["rotation"] = (
        30  # An ellipse's mask is turned already.
    )
    dataset = load(tmp_path, document)
    assert contents(dataset) == OBJECTS
    assert not dataset.crowd.any()
    assert "1 (see --keep-crowds)" in dataset.problems()[0]
    assert load_dataset(tmp_path, "train", keep_crowds=True).crowd.sum() == 1


def test_datumaro_leaves_out_empty_attributes(tmp_path):
    document = with_a_crowd_mask(attributes=0) | {"licenses": [{"name": "", "id": 0, "url": ""}]}
    assert contents(load(tmp_path, document)) == OBJECTS


def test_other_tools_crowds_stay_crowds(tmp_path):
    assert load(tmp_path, with_a_crowd_mask(attributes=1)).crowd.sum() == 1
    document = with_a_crowd_mask(attributes=6)
    document["annotations"][1]["segmentation"] = document["annotations"][0]["segmentation"]
    assert load(tmp_path, document).crowd.sum() == 1


@pytest.mark.parametrize(
    ("rotation", "expected"),
    [
        (90, [14, 2, 34, 34]),
        ("270.0", [14, 2, 34, 34]),
        (-30, [5.1436, 1.3397, 42.8564, 34.6603]),
        (180, [8, 8, 40, 28]),
        ("left", [8, 8, 40, 28]),
    ],
)
def test_a_rotated_box_becomes_the_box_around_it(tmp_path, rotation, expected):
    document = coco_document()
    document["annotations"][2].update(segmentation=[], attributes={"rotation": rotation})
    assert contents(load(tmp_path, document))[1] == [(1, pytest.approx(expected, abs=1e-3))]


@pytest.mark.parametrize("unusable", [[400], "unknown", {"a": 1}, None, float("nan")])
def test_an_unusable_optional_field_is_no_obstacle(tmp_path, unusable):
    document = coco_document() | {"info": unusable, "licenses": unusable}
    document["annotations"][0].update(area=unusable, attributes=unusable, id=unusable)
    document["images"][0]["width"] = unusable
    assert contents(load(tmp_path, document)) == OBJECTS


def test_an_empty_outline_is_no_mask(tmp_path):
    document = coco_document()
    document["annotations"][2]["segmentation"] = [[]]
    with pytest.raises(UserError, match=r"1 objects of 'train' have only boxes, in im1\.png"):
        load(tmp_path, document).require_masks("Mask R-CNN")


def test_empty_boxes_are_left_out_with_one_summary(tmp_path):
    document = coco_document()
    boxes = [[5, 5, 0, 9], [5, 5, 9, -3], [64, 5, 9, 9], [-20, -20, 9, 9], [5, 50, 9, 9]]
    for image_id, bbox in enumerate(boxes, start=1):
        document["annotations"].append({"image_id": image_id, "category_id": 1, "bbox": bbox})
    dataset = load(tmp_path, document)
    assert contents(dataset) == OBJECTS
    (summary,) = dataset.problems()
    assert "5, in im0.png, im1.png, im2.png and 2 more" in summary


def test_boxes_are_clipped_to_the_image(tmp_path):
    document = coco_document()
    document["annotations"][2]["bbox"] = [-5, 40, 100, 20]
    assert contents(load(tmp_path, document))[1] == [(1, [0, 40, WIDTH, HEIGHT])]


@pytest.mark.parametrize("kind", ["polygon", "with a sliver", "run lengths", "compressed"])
def test_each_kind_of_mask(tmp_path, kind):
    expected = np.zeros((HEIGHT, WIDTH), np.uint8)
    expected[8:28, 8:40] = 1
    changes = np.flatnonzero(np.diff(expected.T.ravel())) + 1
    counts = np.diff([0, *changes, expected.size]).tolist()
    compressed = mask_utils.encode(np.asfortranarray(expected))["counts"].decode()
    document = coco_document()
    document["annotations"][2]["segmentation"] = {
        "polygon": [[8, 8, 40, 8, 40, 28, 8, 28]],
        "with a sliver": [[1, 1, 5, 5], [8, 8, 40, 8, 40, 28, 8, 28]],
        "run lengths": {"size": [HEIGHT, WIDTH], "counts": counts},
        "compressed": {"size": [HEIGHT, WIDTH], "counts": compressed},
    }[kind]
    np.testing.assert_array_equal(load(tmp_path, document)[1][1]["masks"], expected[None])


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [4, 4], "counts": [16]},
        {"size": [HEIGHT, WIDTH], "counts": [5, 10**6]},
        {"size": [HEIGHT, WIDTH], "counts": "0oooo0"},
        {"size": [HEIGHT, WIDTH], "counts": "55"},
        {"counts": [5]},
        [[0, 0, 1e12, 0, 5, 5]],
        [[8, 8], [40, 8], [40, 28]],
        "mask.png",
    ],
)
def test_a_broken_mask_names_its_image(tmp_path, segmentation):
    document = coco_document()
    document["annotations"][2]["segmentation"] = segmentation
    with pytest.raises(UserError, match=r"Object 1 of .*im1\.png"):
        load(tmp_path, document)[1]


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"image_id": 99}, r"annotations\[1\] \(id 2\): its image_id is 99"),
        ("annotations", {"category_id": 0}, r"annotations\[1\] \(id 2\): its category_id is 0"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\].*its bbox"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, r"annotations\[1\].*its bbox"),
        ("annotations", {"image_id": None}, r"annotations\[1\].*None is not an id"),
        ("images", {"file_name": "gone.png"}, r"images\[1\] \(id 2\): the image gone.png is not"),
        ("images", {"id": 1}, r"images\[1\].*im0.png has the same id"),
        ("categories", {"name": None}, r"categories\[1\].*it has no name"),
        ("categories", {"id": 1}, r"categories\[1\].*'cat' has the same id"),
    ],
)
def test_an_error_names_the_file_and_the_entry(tmp_path, section, change, message):
    document = coco_document()
    document[section][1].update(change)
    with pytest.raises(UserError, match=r"instances_train\.json: " + message):
        load(tmp_path, document)


@pytest.mark.parametrize("text", ['{"images": [', "", "[]", '{"images": 3, "categories": []}'])
def test_broken_json_names_the_file(tmp_path, text):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(UserError, match=r"labels\.json"):
        load_dataset(tmp_path / "labels.json", "all")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_real_coco_equals_pycocotools():
    root = real_data("coco")
    dataset, oracle = load_dataset(root, "val"), COCO(root / "annotations/instances_val2017.json")
    assert len(dataset) == len(oracle.imgs)
    for index, (_, target) in enumerate(dataset):
        expected = [a for a in oracle.imgToAnns[dataset.ids[index]] if not a["iscrowd"]]
        names = [dataset.classes[label] for label in target["labels"]]
        assert names == [oracle.cats[a["category_id"]]["name"] for a in expected]
        for mask, annotation in zip(target["masks"], expected, strict=True):
            np.testing.assert_array_equal(mask, oracle.annToMask(annotation))
