import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.models.samples import OBJECTS, coco_document, confident_model, unihead, write_coco
from unihead_models import evaluate, save
from unihead_models.data import load_dataset
from unihead_models.evaluation.outcomes import Outcomes
from unihead_models.evaluation.results import read_results


def write_results(path, rows):
    entries = [
        {"image_id": n + 1, "category_id": label + 1, "bbox": [x, y, r - x, b - y], "score": score}
        for n, label, (x, y, r, b), score in rows
    ]
    path.write_text(json.dumps(entries))
    return path


@pytest.mark.parametrize("seed", range(5))
def test_the_best_f1_is_that_of_pycocotools_matches(tmp_path, seed):
    random, document = np.random.default_rng(seed), coco_document()
    document["annotations"][1]["iscrowd"] = 1
    write_coco(tmp_path, document)
    rows = [
        (
            n,
            label ^ int(random.random() < 0.2),
            box + random.uniform(-5, 5, 4),
            random.integers(9) / 9,
        )
        for n, objects in enumerate(OBJECTS)
        for label, box in objects * 3
    ]
    results = write_results(tmp_path / "found.json", rows)
    truth = COCO(tmp_path / "annotations" / "instances_val.json")
    oracle = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    oracle.params.areaRng = oracle.params.areaRng[:1]
    oracle.evaluate()
    scored = [
        (score, match > 0)
        for image in filter(None, oracle.evalImgs)
        for score, match, ignored in zip(
            image["dtScores"], image["dtMatches"][0], image["dtIgnore"][0], strict=True
        )
        if not ignored
    ]

    def at(threshold):
        hits = [hit for score, hit in scored if score >= threshold]
        return 2 * sum(hits) / (len(hits) + 5), np.mean(hits), sum(hits) / 5

    ours = evaluate(None, tmp_path, detections=results)
    assert ours["F1"] == pytest.approx(max(at(score)[0] for score, _ in scored))
    assert (ours["F1"], ours["precision"], ours["recall"]) == pytest.approx(
        at(ours["best_threshold"])
    )


def test_confusion_filters_and_pictures(capsys, tmp_path):
    data = write_coco(tmp_path, coco_document(classes=["$x$", "dog"]))
    rows = [
        (0, 0, OBJECTS[0][0][1], 0.9),
        (0, 0, OBJECTS[0][1][1], 0.8),  # a dog
        (2, 1, [0, 0, 9, 9], 0.7),  # nothing
        (3, 0, OBJECTS[3][0][1], 0.6),
        (1, 0, [0, 0, 9, 9], 0.1),  # below the best threshold
    ]
    results, dataset = write_results(tmp_path / "found.json", rows), load_dataset(data, "val")
    outcomes = Outcomes(dataset, read_results(results, dataset), [0, 1])
    assert outcomes.confusion([0, 1]).tolist() == [[2, 0, 2], [1, 0, 1], [0, 1, 0]]

    whole = evaluate(None, data, detections=results)
    one = evaluate(None, data, detections=results, classes=["$x$"])
    assert (list(one["per_class"]), one["AP"]) == (["$x$"], whole["per_class"]["$x$"]["AP"])
    assert evaluate(None, data, detections=results, threshold=0.85)["recall"] == 1 / 6
    assert evaluate(None, data, detections=results, threshold=1)["F1"] == 0

    pictures = {name: tmp_path / f"{name}.png" for name in ("confusion", "worst")}
    options = [word for name, path in pictures.items() for word in (f"--{name}", path)]
    shown = unihead(capsys, "eval", "--detections", results, "--data", data, *options).out
    assert "is 0.400, with --threshold 0.6: precision 0.500, recall 0.333" in shown
    assert all(Image.open(path).width > 400 for path in pictures.values())


def test_python_gives_what_the_command_prints(capsys, tmp_path):
    model, data = confident_model("gfl_test_resnet"), write_coco(tmp_path)
    save(model, weights := tmp_path / "model.safetensors")
    command = ["eval", weights, "--data", data, "--json", "--nms-iou", 0.1, "--classes", "dog"]
    printed = json.loads(unihead(capsys, *command).out)
    for given in (model, str(weights)):
        assert evaluate(given, data=str(data), nms_iou=0.1, classes=["dog"]) == printed
    assert evaluate(model, data, classes=["dog"]) != printed
