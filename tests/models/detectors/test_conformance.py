"""Every released detector gives the values of the authors' code, fused and eager."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch

import unihead_ops
from tests.conformance import seeded
from unihead_models import load_released
from unihead_models.detectors.factory import parse_name
from unihead_models.detectors.fcos import FCOS
from unihead_models.detectors.gfl import GFLv2
from unihead_models.storage.released import released_keys

FOLDER = Path(seeded.__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz") if path.stem.count("_") > 1)
NAMES.append("tsst_r50")
WITHOUT_CHANCE = {"tsst_r50": {"dropout": 0.0}, "gflv2_unihead_swin_t": {"drop_path": 0.0}}


def assert_near(actual, expected, tolerance, what):
    assert actual.shape == expected.shape, what
    error = (actual.detach() - expected).norm() / expected.norm()
    assert error <= tolerance, f"{what} is off by {error:.2e} of its norm"


def check_dense_outputs(model, images, expected):
    levels = []
    with model.neck.register_forward_hook(lambda module, inputs, output: levels.extend(output)):
        predictions, grid = model.predict(model.pack(images))
    family = parse_name(model.name).family
    outputs = {"class": predictions.logits, "box": predictions.regression}
    if predictions.centerness is not None:
        outputs["centerness"] = predictions.centerness
    if family is GFLv2:
        outputs["class"] = outputs["class"].sigmoid()
    if family is FCOS:
        outputs["box"] = outputs["box"].clamp(min=0) * grid.strides
    assert ("centerness0" in expected) == ("centerness" in outputs)

    for index, level in enumerate(levels):
        assert_near(level.flatten()[::97], expected[f"neck{index}"], 1e-4, f"neck{index}")
    for key, output in outputs.items():
        per_level = output.reshape(len(images), sum(grid.counts), -1).split(grid.counts, 1)
        for index, level in enumerate(per_level):
            nchw = level.transpose(1, 2).flatten()
            assert_near(nchw[::13], expected[f"{key}{index}"], 1e-4, f"{key}{index}")


def check_set_outputs(model, images, expected):
    memory = []
    with model.encoder[-1].register_forward_hook(lambda module, inputs, x: memory.append(x)):
        queries, _ = model.predict(model.pack(images))
    assert_near(memory[0][0].flatten()[::97], expected["memory"], 1e-4, "memory")
    # Rounding can reorder the queries.
    order = torch.cdist(expected["box"], queries.boxes[-1], p=1).argmin(-1, keepdim=True)
    assert_near(queries.boxes[-1].take_along_dim(order, 1), expected["box"], 1e-4, "box")
    logits = queries.logits[-1].take_along_dim(order, 1)
    assert_near(logits.flatten()[::13], expected["class"], 1e-4, "class")


def check_detections(model, images, expected):
    for index, (found, image) in enumerate(zip(model(images), images, strict=True)):
        boxes, scores, labels = (
            expected[f"detections{index}.{key}"] for key in ("boxes", "scores", "labels")
        )
        real = labels < model.num_classes  # The released GFLv2 reports its spare label.
        boxes, scores, labels = boxes[real], scores[real], labels[real]
        limit = torch.tensor(image.shape[:0:-1]).repeat(2)
        boxes = boxes.clamp(min=0).minimum(limit)  # The released TSST does not clip.
        assert_near(found["scores"][: len(scores)], scores, 1e-4, "scores")
        # Detections of nearly equal score can swap places.
        same_kind = (labels[:, None] == found["labels"]) & torch.isclose(
            scores[:, None], found["scores"], rtol=1e-3
        )
        distance = torch.cdist(boxes, found["boxes"], p=1).where(same_kind, torch.inf)
        assert distance.amin(1).isfinite().all()
        assert_near(found["boxes"][distance.argmin(1)], boxes, 1e-4, "boxes")


def check_training(model, images, expected):
    targets = [
        {key: expected[f"target{index}.{key}"] for key in ("boxes", "labels")}
        for index in range(len(images))
    ]
    parts = parse_name(model.name)
    watched = {}
    for key, parameter in model.named_parameters():
        stored = f"grad_norm.{released_keys(parts, key)[0]}"
        if stored in expected:
            watched[stored] = parameter
    assert watched.keys() == {key for key in expected if key.startswith("grad_norm.")}

    model.backbone.requires_grad_(False)  # No stored gradient passes through it.
    losses = model.train()(images, targets)
    assert {f"loss.{key}" for key in losses} == {key for key in expected if key[:5] == "loss."}
    for key, loss in losses.items():
        assert_near(loss, expected[f"loss.{key}"].reshape(()), 1e-4, key)
    gradients = torch.autograd.grad(sum(losses.values()), list(watched.values()))
    for key, gradient in zip(watched, gradients, strict=True):
        assert_near(gradient.double().norm(), expected[key].reshape(()), 1e-3, key)


def run_once(module):
    """Makes a module repeat its first result, since every call here gives it the same input."""
    forward, results = module.forward, []

    def remembered(*inputs):
        if not results:
            with torch.no_grad():
                results.append(forward(*inputs))
        return results[0]

    module.forward = remembered


def test_all_nine_are_there():
    assert len(NAMES) == 9


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_released_code(name):
    with np.load(FOLDER / f"{name}.npz") as stored:
        expected = {key: torch.as_tensor(stored[key]) for key in stored}
    state = seeded.state_dict(FOLDER / f"{name}.keys.txt")
    model = load_released(name, state, **WITHOUT_CHANCE.get(name, {}))
    assert model.num_classes == (91 if name == "tsst_r50" else 5)
    images = seeded.images(expected["sizes"].tolist())
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    run_once(model.backbone)

    for operators in (contextlib.nullcontext(), unihead_ops.use_backend("eager")):
        model.load_state_dict(weights)  # Training moves the tower's running statistics.
        with operators:
            with torch.no_grad():
                check_outputs = check_set_outputs if name == "tsst_r50" else check_dense_outputs
                check_outputs(model.eval(), images, expected)
                check_detections(model, images, expected)
            check_training(model, images, expected)
