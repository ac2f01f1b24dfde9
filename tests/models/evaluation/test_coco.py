"""Results files scored by `unihead eval --detections`, against pycocotools used directly."""

import json

import numpy as np
import pytest
from faster_coco_eval import COCOeval_faster
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.models.data.test_coco import ID_SCHEMES, renumber
from tests.models.samples import (
    HEIGHT,
    OBJECTS,
    WIDTH,
    coco_document,
    real_data,
    unihead,
    write_coco,
)
from unihead_models.data import load_dataset
from unihead_models.data.masks import to_rle
from unihead_models.evaluation.results import read_results, write_results

FIGURES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def perfect(document):
    return [
        {key: entry[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9}
        for entry in document["annotations"]
    ]


def oracle_figures(truth, results, kind):
    oracle = COCOeval(truth, truth.loadRes(results), kind)
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    return oracle.stats


@pytest.fixture
def score(tmp_path, capsys):
    def run(data, results, *more):
        (file := tmp_path / "results.json").write_text(json.dumps(results))
        outcome = unihead(capsys, "eval", "--detections", file, "--data", data, "--json", *more)
        return json.loads(outcome.out) if outcome.status == 0 else outcome.err

    return run


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_real_annotations_score_as_in_pycocotools(score, kind):
    root, random = real_data("coco"), np.random.default_rng(0)
    truth = COCO(root / "annotations" / "instances_val2017.json")
    results = []
    for entry in list(truth.anns.values()) * 2:
        result = {key: entry[key] for key in ("image_id", "category_id")}
        result["score"] = round(random.random(), 2)  # with ties
        if kind == "bbox":
            result["bbox"] = (
                entry["bbox"] + random.normal(0, 0.06, 4) * min(entry["bbox"][2:])
            ).tolist()
        elif not entry["iscrowd"]:
            moved = [
                (outline + random.normal(0, 1.5, len(outline))).tolist()
                for outline in entry["segmentation"]
            ]
            rle = truth.annToRLE({**entry, "segmentation": moved})
            result["segmentation"] = {"size": rle["size"], "counts": rle["counts"].decode()}
        else:
            continue
        results.append(result)
    figures = score(root, results)

    expected = oracle_figures(truth, results, kind)
    assert 0.2 < expected[0] < 0.9
    prefix = "mask_" if kind == "segm" else ""
    assert [figures[prefix + name] for name in FIGURES] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("ids", ["from zero", "repeated", "missing"])
def test_annotation_ids_do_not_change_the_score(tmp_path, score, ids):
    document = coco_document()
    for position, entry in enumerate(document["annotations"]):
        entry["id"] = position if ids == "from zero" else 1
        if ids == "missing":
            del entry["id"]
    assert score(write_coco(tmp_path, document), perfect(document))["AP"] == pytest.approx(1)


def test_absent_optional_fields_do_not_change_the_score(tmp_path, score):
    document = coco_document()
    results = perfect(document)[1:]
    expected = score(write_coco(tmp_path / "clean"), results)
    assert expected["APs"] < expected["APm"] == pytest.approx(1)
    for field in ("area", "iscrowd", "segmentation"):
        for entry in document["annotations"]:
            del entry[field]
        assert score(write_coco(tmp_path / field, document), results) == expected


@pytest.mark.parametrize("unknown", [0, -1, ""])
def test_a_placeholder_area_does_not_change_the_score(tmp_path, score, unknown):
    document = coco_document()
    expected = score(write_coco(tmp_path), perfect(document)[1:])
    for entry in document["annotations"]:
        entry["area"] = unknown
    assert score(write_coco(tmp_path, document), perfect(document)[1:]) == expected


@pytest.mark.parametrize("scheme", ID_SCHEMES)
def test_results_files_carry_the_original_ids(tmp_path, scheme):
    document = renumber(coco_document(), *ID_SCHEMES[scheme])
    dataset = load_dataset(write_coco(tmp_path, document), "val")
    (file := tmp_path / "results.json").write_text(json.dumps(perfect(document)))
    write_results(tmp_path / "again.json", dataset, read_results(file, dataset))
    assert json.loads((tmp_path / "again.json").read_text()) == perfect(document)


def test_a_crowd_excuses_detections_inside_it_and_need_not_be_found(tmp_path, score):
    document = coco_document()
    results = perfect(document)
    inside = [{"image_id": 3, "category_id": 1, "bbox": [x, 5, 9, 9], "score": 1} for x in (5, 25)]
    assert score(write_coco(tmp_path), results + inside)["AP"] < 0.9
    crowd = {"image_id": 3, "category_id": 1, "bbox": [0, 0, 60, 40], "iscrowd": 1}
    document["annotations"].append(crowd)
    write_coco(tmp_path, document)
    assert (
        score(tmp_path, results + inside)["AP"]
        == score(tmp_path, results)["AP"]
        == pytest.approx(1)
    )


def test_no_detections_score_zero(tmp_path, score):
    figures = score(write_coco(tmp_path), [])
    assert (figures["AP"], figures["AP50"], figures["per_class"]["dog"]["AP"]) == (0, 0, 0)


def test_a_class_with_no_objects_has_no_score(tmp_path, score):
    document = coco_document(classes=["cat", "dog", "yak"])
    figures = score(write_coco(tmp_path, document), perfect(document))
    assert (figures["AP"], figures["per_class"]["yak"]["AP"]) == (pytest.approx(1), None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 77}, "results[1]: its image_id is 77"),
        ({"category_id": 0}, "results[1]: its category_id is 0"),
        ({"score": None}, "results[1]: its score is None"),
        ({"segmentation": [[1, 1, 9, 1, 9, 9]]}, "some results have a segmentation"),
    ],
)
def test_a_bad_result_is_named(tmp_path, score, change, message):
    results = perfect(coco_document())
    results[1].update(change)
    assert f"results.json: {message}" in score(write_coco(tmp_path), results)


def test_results_never_replace_annotations(tmp_path, score):
    annotations = write_coco(tmp_path) / "annotations" / "instances_val.json"
    assert "is not a results file" in score(tmp_path, [], "--results", annotations)
    assert json.loads(annotations.read_text()) == coco_document()


def test_results_never_replace_another_tools_list(tmp_path, score):
    (tasks := tmp_path / "tasks.txt").write_text('[{"id": 1, "annotations": []}]')
    assert "is not a results file" in score(write_coco(tmp_path), [], "--results", tasks)
    for results in ([], perfect(coco_document()), []):
        assert "AP" in score(tmp_path, results, "--results", tmp_path / "again.txt")


def test_results_with_boxes_and_masks_score_as_in_pycocotools(tmp_path, score):
    document = coco_document()
    truth = COCO(write_coco(tmp_path) / "annotations" / "instances_val.json")
    results = [
        result | {"segmentation": to_rle(entry["segmentation"], (WIDTH, HEIGHT))}
        for result, entry in zip(perfect(document), document["annotations"], strict=True)
    ]
    # A mistake whose mask is small, and whose box is of medium size.
    sliver = to_rle([[0, 0, 60, 40, 60, 44]], (WIDTH, HEIGHT))
    results.append(results[0] | {"bbox": [0, 0, 60, 44], "segmentation": sliver, "score": 1})
    for with_boxes in (True, False):
        given = [{k: v for k, v in r.items() if with_boxes or k != "bbox"} for r in results]
        figures = score(tmp_path, given, "--results", file := tmp_path / "again.txt")
        for kind, prefix in (("bbox", ""), ("segm", "mask_")):
            ours = [figures[prefix + name] for name in FIGURES]
            expected = oracle_figures(truth, str(file), kind)
            assert [-1 if figure is None else figure for figure in ours] == pytest.approx(expected)


@pytest.mark.parametrize(("ids", "expected"), [([2, 10], 1), ([10, 2], 0.5), (["b", "a"], 0.5)])
def test_tied_scores_rank_by_image_id(tmp_path, score, ids, expected):
    document = coco_document([OBJECTS[1], []])
    for entry, image_id in zip(document["images"], ids, strict=True):
        entry["id"] = image_id
    document["annotations"][0]["image_id"] = ids[0]
    results = [perfect(document)[0] | {"image_id": image_id} for image_id in ids]
    assert score(write_coco(tmp_path, document), results)["AP"] == pytest.approx(expected)


def test_a_crowded_scene_is_scored_in_full(tmp_path, score):
    corners = [(4 * (n % 15), 4 * (n // 15)) for n in range(150)]
    document = coco_document([[(0, [x, y, x + 3, y + 3]) for x, y in corners]])
    figures = score(write_coco(tmp_path, document), perfect(document))
    assert (figures["AP"], figures["AR300"], figures["AR100"]) == pytest.approx((1, 1, 2 / 3))
    for limit in (100, 30):
        figures = score(tmp_path, perfect(document), "--max-detections", limit)
        assert figures["AP"] == pytest.approx(limit / 150, abs=0.01)
        assert figures["max_detections"] == limit


def test_memory_does_not_follow_images_times_classes(monkeypatch, tmp_path, score):
    cells, evaluate = [], COCOeval_faster.evaluate

    def count_cells(evaluator):
        cells.append(len(evaluator.params.imgIds) * len(evaluator.params.catIds))
        evaluate(evaluator)

    monkeypatch.setattr(COCOeval_faster, "evaluate", count_cells)
    objects = [[(label, [4, 4, 20, 20])] for label in range(30)]
    document = coco_document(objects, [f"class {label}" for label in range(50)])
    data = write_coco(tmp_path, document, ["val"], objects)
    assert (score(data, perfect(document))["AP"], sum(cells)) == (pytest.approx(1), 30)


def test_odd_names_stay_text_in_tables_and_plots(tmp_path, capsys):
    names = ["[bold]<b>=1+1:dog:", r"$\oops{x$", "\x1b[2J\u202e猫"]
    document = coco_document(classes=names)
    (file := tmp_path / "results.json").write_text(json.dumps(perfect(document)))
    command = ["eval", "--detections", file, "--data", write_coco(tmp_path, document)]
    outcome = unihead(capsys, *command, "--plot", tmp_path / "curves.png")
    assert outcome.status == 0  # As mathematics, the second name would not even parse.
    assert all(name in outcome.out for name in (*names[:2], r"\x1b[2J\u202e猫"))
    assert Image.open(tmp_path / "curves.png").width > 500
