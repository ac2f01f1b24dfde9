import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.v2.functional import pil_to_tensor

from tests.models.samples import (
    CLASSES,
    HEIGHT,
    OBJECTS,
    WIDTH,
    coco_document,
    confident_model,
    picture,
    unihead,
    write_coco,
    write_images,
)
from unihead_models import predict
from unihead_models.common.drawing import draw_objects
from unihead_models.data.images import IMAGE_SUFFIXES, read_image
from unihead_models.data.masks import decode_mask
from unihead_models.deploy import annotate, predictions
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.weights import ModelCard, save


class RedFinder(Detector):
    """Reports the red area of whatever it is given, so the right answer is known at any size."""

    def __init__(self):
        super().__init__(torch.nn.Linear(1, 1), num_classes=2)
        self.seen = []

    def forward(self, images):
        self.seen[:] = images
        red = images[0][0] > 135 / 255
        rows, columns = red.nonzero().T
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        found = {"boxes": box[None].float(), "masks": red[None, None].float()}
        return [found | {"scores": torch.tensor([0.6]), "labels": torch.tensor([1])}]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save(confident_model(num_dat=0, num_cit=0), path)
    yield path
    path.unlink()


@pytest.mark.parametrize("form", ["path", "turned", "pillow", "uint8", "float"])
def test_results_are_in_the_original_pixels(tmp_path, form):
    model = ModelCard("red", CLASSES, (50, 200)).attach(RedFinder())
    image = picture([(0, [40, 20, 120, 60])], size=(160, 100))
    image.save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    given = {
        "path": str(tmp_path / "a.png"),
        "turned": tmp_path / "turned.png",
        "pillow": image.convert("RGBA"),
        "uint8": pil_to_tensor(image),
        "float": pil_to_tensor(image) / 255,
    }[form]
    found = predict(model, given)
    assert model.seen[0].shape == (3, 50, 80)
    assert (found.boxes.tolist(), found.names) == ([[40, 20, 120, 60]], ["dog"])
    np.testing.assert_array_equal(decode_mask(found.masks[0]), np.asarray(image)[..., 0] > 135)
    assert len(predict(model, given, threshold=0.7)) == 0


def test_folders_in_and_pictures_and_json_out(capsys, tmp_path, weights):
    for folder in ("a", "b/deeper"):
        write_images(tmp_path / "in" / folder, OBJECTS[:1])
    picture(size=(200, 90)).save(single := tmp_path / "in" / "<b> $x$.JPG")
    (tmp_path / "in" / "notes.txt").write_text("not an image")
    out = tmp_path / "in" / "found"
    for _ in range(2):  # The second call must not take the first's pictures for input.
        assert unihead(capsys, "predict", weights, tmp_path / "in", "--out", out).status == 0
    written = sorted(str(file.relative_to(out)) for file in out.rglob("*.*"))
    assert written == ["<b> $x$.JPG", "a/im0.png", "b/deeper/im0.png", "detections.json"]
    record = json.loads((out / "detections.json").read_text())[0]
    assert (record["file"], record["width"], record["height"]) == (str(single), 200, 90)
    expected = predict(confident_model(num_dat=0, num_cit=0), single)
    assert [found["class"] for found in record["detections"]] == expected.names != []
    np.testing.assert_allclose([d["box"] for d in record["detections"]], expected.boxes, atol=0.01)
    assert Image.open(out / single.name).size == (200, 90)


def test_bad_images_do_not_stop_the_others(capsys, tmp_path, weights):
    write_images(folder := tmp_path / "in", OBJECTS[:3])
    (folder / "im1.png").write_bytes((folder / "im1.png").read_bytes()[:70])
    outcome = unihead(capsys, "predict", weights, folder, "gone.jpg", "--out", tmp_path / "out")
    assert outcome.status == 1
    assert all(text in outcome.err for text in ("im1.png", "gone.jpg", "2 of 4 images"))
    assert sorted(f.name for f in (tmp_path / "out").iterdir()) == [
        "detections.json",
        "im0.png",
        "im2.png",
    ]


def test_the_originals_are_never_drawn_on(capsys, tmp_path, weights):
    write_images(tmp_path)
    outcome = unihead(capsys, "predict", weights, tmp_path, "--out", tmp_path)
    assert "would overwrite the image" in outcome.err
    assert Image.open(tmp_path / "im0.png").tobytes() == picture(OBJECTS[0]).tobytes()


def test_other_peoples_images_are_never_replaced(capsys, tmp_path, weights):
    write_images(tmp_path / "new", OBJECTS[1:2])
    write_images(tmp_path / "old")
    outcome = unihead(capsys, "predict", weights, tmp_path / "new", "--out", tmp_path / "old")
    assert "would overwrite the image" in outcome.err
    assert Image.open(tmp_path / "old" / "im0.png").tobytes() == picture(OBJECTS[0]).tobytes()


def recorded(out):
    return [Path(r["file"]).name for r in json.loads((out / "detections.json").read_text())]


def test_only_our_own_untouched_pictures_are_replaced(capsys, tmp_path, weights):
    write_images(new := tmp_path / "new", OBJECTS[:3])
    write_images(out := tmp_path / "photos", OBJECTS[3:4])

    def run(name):
        return unihead(capsys, "predict", weights, new / name, "--out", out)

    assert [run(name).status for name in ("im1.png", "im2.png", "im1.png")] == [0, 0, 0]
    assert recorded(out) == ["im1.png", "im2.png"]
    Image.open(out / "im2.png").rotate(180).save(out / "im2.png")
    assert all("would overwrite the image" in run(name).err for name in ("im0.png", "im2.png"))


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
def test_our_pictures_are_known_and_readable_in_every_format(tmp_path, suffix):
    predictions.save_picture(picture(), path := tmp_path / f"a{suffix}")
    assert (predictions.is_our_picture(path), read_image(path).size) == (True, (WIDTH, HEIGHT))


def test_someone_elses_detections_file_is_left_alone(capsys, tmp_path, weights):
    write_images(tmp_path / "in", OBJECTS[:1])
    (tmp_path / "detections.json").write_text(text := '[{"image_id": 1}]')
    outcome = unihead(capsys, "predict", weights, tmp_path / "in", "--out", tmp_path)
    assert (outcome.status, (tmp_path / "detections.json").read_text()) == (1, text)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OSError, signal.SIGTERM])
def test_a_stopped_call_keeps_its_detections(monkeypatch, capsys, tmp_path, weights, stop):
    def save_or_stop(image, path):
        if path.name == "im2.png":
            raise signal.raise_signal(stop) if stop is signal.SIGTERM else stop

    monkeypatch.setattr(annotate, "save_picture", save_or_stop)
    write_images(tmp_path / "in")
    assert unihead(capsys, "predict", weights, tmp_path / "in", "--out", tmp_path / "out").status
    assert recorded(tmp_path / "out") == ["im0.png", "im1.png", "im2.png"]


def test_detections_are_written_along_the_way(monkeypatch, tmp_path):
    monkeypatch.setattr(predictions, "_SECONDS_BETWEEN_WRITES", -1)
    predictions.DetectionsFile(tmp_path).add({"file": "a.png", "detections": []})
    assert recorded(tmp_path) == ["a.png"]


@pytest.mark.parametrize("name", ["gfl_test_resnet", "faster_rcnn_test_resnet"])
def test_a_low_threshold_is_honoured(name):
    model = ModelCard(name, [str(n) for n in range(50)], (HEIGHT, WIDTH)).build().eval()
    scores = predict(model, picture(OBJECTS[0]), threshold=0.005).scores
    assert 0.005 <= scores.min() < 0.05


def test_an_image_that_fills_the_limit_gets_a_higher_one(capsys, tmp_path, weights):
    picture(size=(256, 192)).save(image := tmp_path / "crowd.png")

    def found(*more):
        command = ["predict", weights, image, "--out", tmp_path / "out", "--image-size", 128, 192]
        notes = unihead(capsys, *command, "--threshold", 0.2, *more).err
        (record,) = json.loads((tmp_path / "out" / "detections.json").read_text())
        return len(record["detections"]), "--max-detections" in notes

    assert found("--max-detections", 100) == (100, True)
    assert found() == found("--max-detections", 5000) > (100, True)


def test_a_black_and_white_scan(capsys, tmp_path, weights):
    picture().convert("1").save(scan := tmp_path / "scan.tif", compression="group4")
    assert unihead(capsys, "predict", weights, scan, "--out", tmp_path / "out").status == 0
    assert Image.open(tmp_path / "out" / "scan.tif").mode == "RGB"


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_tensor_of_0_to_255_must_be_uint8(dtype):
    model = ModelCard("red", CLASSES, (50, 200)).attach(RedFinder())
    with pytest.raises(UserError, match="with values up to 230"):
        predict(model, pil_to_tensor(picture(OBJECTS[0])).to(dtype))


def test_a_mask_tints_its_own_pixels():
    mask = np.zeros((100, 200), np.uint8)
    mask[60:, 100:] = 1
    drawn = draw_objects(Image.new("RGB", (200, 100)), [[0, 0, 9, 9]], [0], [""], iter([mask]))
    assert (max(drawn.getpixel((100, 60))), max(drawn.getpixel((99, 60)))) == (102, 0)


def test_captions_are_drawn_as_text_on_one_line():
    blank = Image.new("RGB", (200, 100))
    drawn = [
        draw_objects(blank, [[5, 50, 60, 90]], [0], [text]) for text in ("a\nb", r"a\nb", "ab")
    ]
    assert drawn[0].tobytes() == drawn[1].tobytes() != drawn[2].tobytes()


def test_eval_matches_classes_by_name_and_agrees_with_its_results_file(capsys, tmp_path, weights):
    model = confident_model(num_dat=0, num_cit=0)
    found = [predict(model, picture(objects), threshold=0) for objects in OBJECTS]
    classes = ["yak", "dog", "cat"]
    labelled = [
        [(classes.index(name), box.tolist()) for name, box in zip(f.names, f.boxes, strict=True)]
        for f in found
    ]
    data = write_coco(tmp_path, coco_document(labelled, classes))
    results = tmp_path / "results.json"
    outcome = unihead(capsys, "eval", weights, "--data", data, "--json", "--results", results)
    assert json.loads(outcome.out)["AP"] == pytest.approx(1)
    again = unihead(capsys, "eval", "--detections", results, "--data", data, "--json")
    assert json.loads(again.out)["AP"] == pytest.approx(1)

    write_coco(tmp_path, coco_document(classes=["ant", "bee"]))
    assert "none in common" in unihead(capsys, "eval", weights, "--data", data).err


def test_eval_writes_results_for_unlabelled_images(capsys, tmp_path, weights):
    data = write_coco(tmp_path, coco_document([[], []]), splits=["test-dev"])
    results = tmp_path / "results.json"
    outcome = unihead(
        capsys, "eval", weights, "--data", data, "--split", "test-dev", "--results", results
    )
    assert (outcome.status, outcome.out) == (0, "")
    entries = json.loads(results.read_text())
    assert {entry["image_id"] for entry in entries} == {1, 2}
    assert all(e["bbox"][2] <= WIDTH and e["bbox"][3] <= HEIGHT for e in entries)
