"""Damaged annotation files: each one loads and gives sound items, or gets a clear error."""

import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import samples
from unihead_models.data import load_dataset
from unihead_models.errors import UserError

many = settings(max_examples=10 * settings().max_examples)

ODD_TEXTS = [
    "",
    " ",
    "nan",
    "inf",
    "1e999",
    "-3",
    "1,5",
    "1.5",
    "9" * 30,
    "\0",
    "\ud800",
    "..",
    "é" * 300,
]
ODD_VALUES = st.one_of(
    st.sampled_from(
        [None, True, 0, -1, 1.5, 2**31, 2**64, 10**400, 1e300, float("nan"), float("inf")]
    ),
    st.sampled_from(ODD_TEXTS),
    st.sampled_from(
        [[], {}, [[]], [None], [1, 2], [[1, 2, 3]], [[0, 0, 1e9, 0, 1e9, 1e9]], {"a": 1}]
    ),
    st.fixed_dictionaries(
        {
            "size": st.sampled_from([[48, 64], [1, 1], [2**20, 2**20], None]),
            "counts": st.one_of(st.text(max_size=8), st.lists(st.integers(-5, 4000), max_size=4)),
        }
    ),
)


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    root = samples.write_coco(tmp_path_factory.mktemp("coco"), splits=["train"])
    assert len(load_dataset(root, "train")) == len(samples.OBJECTS)
    return root, root / "annotations" / "instances_train.json"


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    root = samples.write_voc(tmp_path_factory.mktemp("voc"), splits=["train"])
    assert len(load_dataset(root, "train")) == len(samples.OBJECTS)
    return root, root / "Annotations" / "im0.xml"


def assert_loads_or_explains(root, file, contents):
    original = file.read_bytes()
    file.write_bytes(contents)
    try:
        with contextlib.suppress(UserError):
            dataset = load_dataset(root, "train")
            dataset.check_headers()
            dataset.problems()
            for image, target in dataset:
                x0, y0, x1, y1 = target["boxes"].unbind(1)
                assert ((x0 >= 0) & (x0 < x1) & (x1 <= image.shape[2])).all()
                assert ((y0 >= 0) & (y0 < y1) & (y1 <= image.shape[1])).all()
                assert all(0 <= label < len(dataset.classes) for label in target["labels"])
    finally:
        file.write_bytes(original)


def places(node):
    """Every (container, key) of a JSON document."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    return [place for key in keys for place in [(node, key), *places(node[key])]]


@many
@given(data=st.data())
def test_coco_with_any_value_changed_or_missing(coco, data):
    document = samples.coco_document(samples.OBJECTS[:2])
    for _ in range(data.draw(st.integers(1, 2))):
        choices = places(document)
        container, key = choices[data.draw(st.integers(0, len(choices) - 1))]
        if data.draw(st.integers(0, 5)):
            container[key] = json.loads(json.dumps(data.draw(ODD_VALUES)))
        else:
            del container[key]
    assert_loads_or_explains(*coco, json.dumps(document).encode())


@many
@given(data=st.data())
def test_voc_with_any_element_changed_missing_or_repeated(voc, data):
    text = samples.voc_xml(0)
    element = data.draw(st.sampled_from(list(re.finditer(r"(?=(<(\w+)>.*?</\2>))", text))))
    whole, tag = element.groups()
    refilled = [f"<{tag}>{odd}</{tag}>" for odd in [*ODD_TEXTS, "<a/>", "&amp;", "&x;"]]
    changed = text.replace(whole, data.draw(st.sampled_from(["", 2 * whole, *refilled])), 1)
    assert_loads_or_explains(*voc, changed.encode(errors="surrogatepass"))


@many
@given(data=st.data(), which=st.sampled_from(["json", "xml", "list", "image"]))
def test_any_bytes_cut_out_or_put_in(coco, voc, data, which):
    root, file = coco if which == "json" else voc
    others = {"list": "ImageSets/Main/train.txt", "image": "JPEGImages/im0.png"}
    file = root / others[which] if which in others else file
    contents = file.read_bytes()
    start = data.draw(st.integers(0, len(contents)))
    end = start + data.draw(st.sampled_from([0, 1, 7, len(contents)]))
    heads = [b"\xff\xfe", b"[" * 5000, b'<?xml version="1.0" encoding="gbk"?>', b"<a>" * 5000]
    inserted = data.draw(st.binary(max_size=4) | st.sampled_from(heads))
    assert_loads_or_explains(root, file, contents[:start] + inserted + contents[end:])
