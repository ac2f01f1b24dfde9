import json

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from tests.models.samples import CLASSES, HEIGHT, OBJECTS, WIDTH, confident_model, picture
from unihead_models import create_model, load, predict, save
from unihead_models.common.drawing import draw_objects
from unihead_models.errors import UserError

IMAGE = picture(OBJECTS[0])


@pytest.fixture(scope="module")
def model():
    return confident_model("gfl_test_resnet")


def largest_overlap(found):
    boxes = torch.from_numpy(found.boxes)
    same = torch.from_numpy(found.labels[:, None] == found.labels)
    return (box_iou(boxes, boxes).nan_to_num() * same).triu(1).max()


@pytest.mark.parametrize("name", ["gfl_test_resnet", "faster_rcnn_test_resnet", "tsst_test_resnet"])
def test_each_control_in_each_kind_of_detector(name):
    model = confident_model(name)
    everything = predict(model, IMAGE, 0, max_detections=2000)
    assert (
        largest_overlap(everything)
        > 0.05
        >= largest_overlap(predict(model, IMAGE, 0, nms_iou=0.05))
    )
    # The weaker class fills the few places, with the scores that it had.
    weaker = CLASSES[1 - everything.labels[0]]
    only = predict(model, IMAGE, 0, max_detections=3, classes=[weaker])
    assert only.names == [weaker] * 3
    np.testing.assert_allclose(only.scores, everything.filter(classes=weaker).scores[:3], atol=1e-6)
    assert predict(model, IMAGE, 0, max_detections=2000).names == everything.names


def test_a_list_is_batched_by_size_and_gives_what_each_image_would(model):
    images = [
        np.asarray(IMAGE),
        picture(OBJECTS[1]),
        picture(size=(30, 60)),
        np.asarray(IMAGE) / 255,
    ]
    batches = []
    with model.backbone.register_forward_pre_hook(lambda _, x: batches.append(len(x[0]))):
        together = predict(model, images, max_detections=5)
    assert batches == [2, 1, 1]
    for found, image in zip(together, [IMAGE, *images[1:3], IMAGE], strict=True):
        np.testing.assert_allclose(found.boxes, predict(model, image).boxes[:5], atol=1e-2)
    assert predict(model, []) == []


def test_a_result_is_filtered_drawn_and_stored(model):
    found = predict(model, np.asarray(IMAGE)[:, ::-1])
    threshold = found.scores[4]
    assert found.filter(threshold).to_json() == found[:5].to_json() != found.to_json()
    assert json.loads(json.dumps(found[0].to_json()))[0]["class"] == found.names[0]
    assert np.array_equal(found[:0].draw(), np.asarray(IMAGE)[:, ::-1])
    assert not np.array_equal(found.draw(), found[:0].draw())


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((3, 48, 64), np.uint8), {}, r"shape \(3, 48, 64\)"),
        (np.full((48, 64, 3), 200.0), {}, "values up to 200"),
        (IMAGE, {"classes": "cat,yak"}, "no class 'yak'. The classes are cat, dog"),
        (IMAGE, {"nms_iou": 50}, "from 0 to 1"),
    ],
)
def test_a_mistake_is_named(model, image, options, message):
    with pytest.raises(UserError, match=message):
        predict(model, image, **options)


def test_a_detector_from_ones_own_loop_is_saved(tmp_path):
    own, path = create_model("gfl_test_resnet", 2), tmp_path / "own.safetensors"
    for wrong in ({}, {"classes": ["cat"], "image_size": (HEIGHT, WIDTH)}):
        with pytest.raises(UserError, match="classes"):
            save(own, path, **wrong)
    state = torch.get_rng_state()
    save(own, str(path), classes=CLASSES, image_size=(WIDTH, HEIGHT))
    assert torch.get_rng_state().equal(state)
    loaded = load(path).train()
    torch.testing.assert_close(loaded.state_dict(), own.state_dict(), atol=0, rtol=0)
    assert (loaded.classes, loaded.card.image_size) == (CLASSES, (HEIGHT, WIDTH))
    assert len(predict(loaded, IMAGE, 0)) > 0
    assert loaded.neck.training
    own.class_predictor = torch.nn.Conv2d(256, 2, 1)
    with pytest.raises(UserError, match="of another shape"):
        save(own, path, CLASSES, (HEIGHT, WIDTH))


def test_a_caption_never_covers_another():
    blank, box = picture(size=(300, 200)), [50, 50, 200, 150]
    one, two = (draw_objects(blank, [box] * n, [0, 1][:n], ["first", "other"][:n]) for n in (1, 2))
    above = (0, 0, 300, 50)
    assert one.crop(above).tobytes() == two.crop(above).tobytes() != blank.crop(above).tobytes()
    assert one.tobytes() != two.tobytes()
