import numpy as np
import pytest

from tests.models.samples import voc_xml, write_labels, write_pixels
from unihead_models.data import load_dataset
from unihead_models.errors import UserError

STORED, UPRIGHT = (80, 60), (60, 80)
FITS_BOTH, ONLY_UPRIGHT, ONLY_STORED = [5, 5, 20, 10], [5, 60, 20, 18], [60, 5, 18, 20]
LABEL_STUDIO = {"info": {"contributor": "Label Studio"}}
PIXELS = np.random.default_rng(0).integers(0, 256, STORED[::-1], np.uint8)
QUARTER, HALF = 6, 3


def write(root, split="train", turn=QUARTER, size=STORED, bbox=FITS_BOTH, **more):
    write_pixels(root / split / "a.png", PIXELS, turn)
    file = root / "annotations" / f"instances_{split}.json"
    write_labels(file, ["a.png"], [{"bbox": bbox}], size, **more)
    return root


def way_up(dataset):
    dataset.check_headers()
    pixels = dataset.pixels(0)[0].numpy()
    assert pixels.shape[::-1] == dataset.size(0)
    return "stored" if np.array_equal(pixels, PIXELS) else "upright"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"size": UPRIGHT}, "upright"),
        ({"size": STORED}, "stored"),
        ({"size": (0, 0)}, "upright"),
        ({"size": (0, 0), "bbox": ONLY_STORED}, "stored"),
        ({"size": STORED, "bbox": ONLY_UPRIGHT}, "upright"),
        ({"size": UPRIGHT, "bbox": ONLY_STORED}, "stored"),
        ({"size": UPRIGHT, "bbox": [40, 5, 22, 10]}, "upright"),  # It only sticks out.
        ({"size": STORED, **LABEL_STUDIO}, "upright"),
        ({"turn": HALF}, "upright"),
    ],
)
def test_one_splits_evidence_settles_them_all(tmp_path, labels, expected):
    write(write(tmp_path, **labels), "val", turn=HALF)
    for split in ("train", "val"):
        dataset = load_dataset(tmp_path, split)
        assert way_up(dataset) == expected
        assert expected in dataset.problems()[0]


def test_boxes_are_clipped_to_the_image_as_it_was_shown(tmp_path):
    write(tmp_path, bbox=ONLY_UPRIGHT, **LABEL_STUDIO)
    assert load_dataset(tmp_path, "train")[0][1]["boxes"].tolist() == [[5, 60, 25, 78]]


def test_label_studio_scales_upright_polygons_to_the_stored_size(tmp_path):
    right_half = {"bbox": [40, 0, 40, 60], "segmentation": [[40, 0, 80, 0, 80, 60, 40, 60]]}
    write_pixels(tmp_path / "a.png", PIXELS, QUARTER)
    write_labels(tmp_path / "result.json", ["a.png"], [right_half], STORED, **LABEL_STUDIO)
    _, target = load_dataset(tmp_path, "all")[0]
    assert target["boxes"].tolist() == [[30, 0, 60, 80]]
    assert target["masks"].sum() == target["masks"][..., 30:].sum() == 30 * 80


def test_label_studios_xml(tmp_path):
    write_pixels(tmp_path / "im1.png", PIXELS, QUARTER)
    owner = "<owner><name>Label Studio</name></owner><size>"
    text = voc_xml(1).replace(">64<", ">80<").replace(">48<", ">60<").replace("<size>", owner)
    (tmp_path / "im1.xml").write_text(text)
    assert way_up(load_dataset(tmp_path, "all")) == "upright"


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ({"bbox": ONLY_UPRIGHT}, {"bbox": ONLY_STORED}),
        (LABEL_STUDIO, {"bbox": ONLY_STORED}),
        ({"size": UPRIGHT}, {"size": STORED}),
    ],
)
def test_conflicting_evidence_needs_the_option(tmp_path, train, val):
    write(write(tmp_path, **train), "val", **val)
    with pytest.raises(UserError, match=r"upright, by .* as stored, by .*a\.png.*--orientation"):
        load_dataset(tmp_path, "train")
    for chosen in ("upright", "stored"):
        assert way_up(load_dataset(tmp_path, "train", orientation=chosen)) == chosen


def test_labels_that_fit_neither_orientation(tmp_path):
    dataset = load_dataset(write(tmp_path, size=(160, 120)), "train")
    for read in (dataset.check_headers, lambda: dataset[0]):
        with pytest.raises(UserError, match=r"a\.png is 60×80 pixels, but .* says 160×120"):
            read()
