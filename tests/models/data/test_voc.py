import re

import pytest

from tests.models.samples import (
    CLASSES,
    OBJECTS,
    contents,
    picture,
    real_data,
    voc_xml,
    write_images,
    write_voc,
    write_xml_files,
)
from unihead_models.data import load_dataset
from unihead_models.errors import UserError

PART = (
    "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax>"
    "</bndbox></part>"
)
HARMLESS_EDITS = {
    "none": str,
    "decimals": lambda xml: re.sub(r">(\d+)<", r">\1.0<", xml),
    "parts": lambda xml: xml.replace("<object>", f"<object>{PART}"),
    "no difficult": lambda xml: xml.replace("<difficult>0</difficult>", ""),
    "empty difficult": lambda xml: xml.replace("<difficult>0</difficult>", "<difficult/>"),
    "no size": lambda xml: re.sub("<size>.*</size>", "", xml),
    "zero size": lambda xml: re.sub(r"(width|height)>\d+", r"\1>0", xml),
    "another image's filename": lambda xml: re.sub(r"im\d\.png", "im1.png", xml),
    "spaces": lambda xml: re.sub(r">([^<]+)<", r">\n  \1 <", xml),
    "its own filename": lambda xml: xml.replace(".png", ".xml"),
    "comments": lambda xml: xml.replace("<xmax>4", "<xmax>4<!-- checked -->"),
    "unknown size": lambda xml: re.sub(r"(width|height)>\d+", r"\1>Unspecified", xml),
    "byte-order mark": lambda xml: f'\ufeff<?xml version="1.0" encoding="utf-8"?>\r\n{xml}',
}


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_files_as_tools_write_them(tmp_path, edit):
    dataset = load_dataset(write_voc(tmp_path, HARMLESS_EDITS[edit]), "train")
    assert (dataset.classes, contents(dataset)) == (CLASSES, OBJECTS)


def test_fractional_coordinates_are_kept(tmp_path):
    write_voc(tmp_path, lambda xml: xml.replace("<xmin>8<", "<xmin>8.75<"))
    assert contents(load_dataset(tmp_path, "train"))[1] == [(1, [8.75, 8, 40, 28])]


def test_untidy_split_lists(tmp_path):
    lists = write_voc(tmp_path) / "ImageSets" / "Main"
    text = "\ufeff#\r\nim0\r\n\r\n im1 \r\nim2.png\r\nJPEGImages\\im3.png\r\nim4\r\nim4\r\n\r\n"
    (lists / "train.txt").write_bytes(text.encode())
    (lists / "cat_train.txt").write_text("im0  1\nim1 -1\n")
    assert contents(load_dataset(tmp_path, "train")) == OBJECTS


def test_spaces_scripts_and_capitals_in_names(tmp_path):
    write_voc(tmp_path, classes=["γάτα", "狗"])
    (tmp_path / "JPEGImages/im1.png").rename(tmp_path / "JPEGImages/写真 v1.2.PNG")
    (tmp_path / "Annotations/im1.xml").rename(tmp_path / "Annotations/写真 v1.2.XML")
    (tmp_path / "ImageSets/Main/val.txt").write_text("写真 v1.2\n", encoding="utf-8")
    (tmp_path / "ImageSets/Main/train.txt").write_text("im0\n")
    dataset = load_dataset(tmp_path, "val")
    assert (dataset.classes, contents(dataset)) == (["γάτα", "狗"], [OBJECTS[1]])


def test_every_split_has_the_same_sorted_classes(tmp_path):
    write_voc(tmp_path, classes=["zebra", "ant"])
    (tmp_path / "ImageSets/Main/val.txt").write_text("im3\n")
    dataset = load_dataset(tmp_path, "val")
    assert (dataset.classes, dataset[0][1]["labels"].tolist()) == (["ant", "zebra"], [1])


def test_difficult_objects_are_not_trained_on(tmp_path):
    write_voc(tmp_path, lambda xml: xml.replace("dog</name><difficult>0", "dog</name><difficult>1"))
    cats = [[found for found in image if found[0] == 0] for image in OBJECTS]
    assert contents(load_dataset(tmp_path, "train")) == cats


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (voc_xml(1)[:-20], "is not valid Pascal VOC XML"),
        ("", "is not valid Pascal VOC XML"),
        ("<svg/>", "outermost element is <svg>"),
        (voc_xml(1).replace("<xmax>40", "<xmax>4o"), "object 1: its xmax is '4o'"),
        (voc_xml(1).replace("bndbox", "polygon"), "object 1: it has no <bndbox>"),
        (voc_xml(1).replace("dog", ""), "object 1: it has no name"),
        (voc_xml(1).replace("object>", "Object>"), "its boxes are not in <object>"),
        (voc_xml(1).replace("</bndbox>", "</bndbox><bndbox/>"), "more than one <bndbox>"),
        (f'<!DOCTYPE a [<!ENTITY e0 "lol">{ENTITIES}]><annotation>&e1;</annotation>', "DOCTYPE"),
        (f'<!DOCTYPE a [<!ENTITY e0 "lol">{ENTITIES}]><annotation>&e12;</annotation>', "entit"),
    ],
)
def test_broken_xml_names_the_file(tmp_path, text, message):
    (write_voc(tmp_path) / "Annotations" / "im1.xml").write_text(text)
    with pytest.raises(UserError, match=rf"im1\.xml.*{message}"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        (["JPEGImages/im3.png"], r"im3\.xml: the image im3\.\* is not in .*JPEGImages"),
        (["JPEGImages/im3.png", "Annotations/im3.xml"], r"train\.txt, line 4: the image im3"),
    ],
)
def test_a_missing_file_is_named(tmp_path, gone, message):
    write_voc(tmp_path)
    for name in gone:
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path, "train")


def test_a_stale_filename_never_borrows_another_annotations_image(tmp_path):
    write_voc(tmp_path, HARMLESS_EDITS["another image's filename"])
    (tmp_path / "JPEGImages" / "im3.png").unlink()
    with pytest.raises(UserError, match=r"im3\.xml: the image"):
        load_dataset(tmp_path, "train")


def test_the_filename_chooses_among_images_of_one_stem(tmp_path):
    picture().save(write_voc(tmp_path) / "JPEGImages" / "im0.bmp")
    assert load_dataset(tmp_path, "train").files[0].endswith("im0.png")


def test_a_listed_name_with_a_dot_does_not_pass_for_a_shorter_one(tmp_path):
    (write_voc(tmp_path) / "ImageSets/Main/val.txt").write_text("im0.2\n")
    with pytest.raises(UserError, match=r"line 1: the image im0\.2\.\* is not in"):
        load_dataset(tmp_path, "val")


def test_images_of_one_stem_are_not_guessed_between(tmp_path):
    write_voc(tmp_path, lambda xml: re.sub("<filename>.*</filename>", "", xml))
    picture().save(tmp_path / "JPEGImages" / "im0.bmp")
    with pytest.raises(UserError, match=r"im0 could be im0\.bmp or im0\.png"):
        load_dataset(tmp_path, "train")


def test_filenames_serve_where_the_xml_files_are_named_otherwise(tmp_path):
    write_voc(tmp_path, splits=[])
    for file in list((tmp_path / "Annotations").iterdir()):
        file.rename(file.with_name(f"labels of {file.name}"))
    assert contents(load_dataset(tmp_path, "all")) == OBJECTS


def test_a_stale_filename_never_borrows_an_unlabelled_image(tmp_path):
    write_voc(tmp_path, lambda xml: xml.replace("im3.png", "spare.png"))
    (tmp_path / "JPEGImages/im3.png").rename(tmp_path / "JPEGImages/spare.png")
    with pytest.raises(UserError, match=r"im3\.xml: the image"):
        load_dataset(tmp_path, "train")


def test_a_listed_image_with_no_xml_file_has_no_objects(tmp_path):
    (write_voc(tmp_path) / "Annotations/im2.xml").unlink()
    dataset = load_dataset(tmp_path, "train")
    assert contents(dataset) == OBJECTS
    assert "read as empty: 1, such as im2.png" in dataset.problems()[0]


def test_lists_of_the_images_paths(tmp_path):
    (write_voc(tmp_path) / "JPEGImages").rename(tmp_path / "photos")
    (tmp_path / "ImageSets/Main/val.txt").write_text("photos/im1.png\n")
    assert contents(load_dataset(tmp_path, "val")) == [OBJECTS[1]]


def test_vott_writes_only_lists_for_each_class(tmp_path):
    lists = write_voc(tmp_path, splits=[]) / "ImageSets/Main"
    (lists / "cat.txt").write_text("im0.png 1\nim1.png -1")
    assert contents(load_dataset(tmp_path, "all")) == OBJECTS
    for name in ("cat", "big_dog"):
        (lists / f"{name}_train.txt").write_text("im0.png 1\nim1.png -1\nim2.png -1")
        (lists / f"{name}_val.txt").write_text("im3.png 1\nim4.png -1")
    assert contents(load_dataset(tmp_path, "train")) == OBJECTS[:3]
    assert contents(load_dataset(tmp_path, "val")) == OBJECTS[3:]


@pytest.mark.parametrize("listed", [True, False])
def test_cvat_keeps_nested_folders(tmp_path, listed):
    for day, objects in (("day1", OBJECTS[:1]), ("day2", OBJECTS[1:2])):
        write_images(tmp_path / "JPEGImages" / day, objects)
        write_xml_files(tmp_path / "Annotations" / day, objects=objects)
    if listed:
        (tmp_path / "ImageSets/Main").mkdir(parents=True)
        (tmp_path / "ImageSets/Main/default.txt").write_text("day1/im0\nday2/im0\n")
    dataset = load_dataset(tmp_path, "all")
    assert (contents(dataset), dataset.ids[1]) == (OBJECTS[:2], "day2/im0")
    (tmp_path / "JPEGImages/day2/im0.png").rename(tmp_path / "JPEGImages/im0.png")
    with pytest.raises(UserError, match="the image day2/im0"):
        load_dataset(tmp_path, "all")


def test_cvats_rotated_boxes(tmp_path):
    turn = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    write_voc(tmp_path, lambda xml: xml.replace("</object>", f"{turn}</object>"))
    assert contents(load_dataset(tmp_path, "train"))[1] == [(1, pytest.approx([14, 2, 34, 34]))]


@pytest.mark.parametrize("encoding", ["GBK", "Shift_JIS", "UTF-16"])
def test_xml_in_the_encoding_that_it_declares(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>{voc_xml(1, classes=["", "犬"])}'
    (tmp_path / "im1.xml").write_text(text, encoding)
    picture().save(tmp_path / "im1.png")
    assert load_dataset(tmp_path, "all").classes == ["犬"]


def test_bccd():
    dataset = load_dataset(real_data("bccd"), "train")
    assert (len(dataset), dataset.classes) == (205, ["Platelets", "RBC", "WBC"])
    assert "BloodImage_00343.jpg" in dataset.problems()[0]
