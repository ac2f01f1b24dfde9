"""`unihead eval` scores no image that the weights were trained on, unless asked."""

import json
import shutil

import pytest
from PIL import Image

from tests.models.samples import status_of, unihead, write_voc
from tests.models.training.runs import brief_training, scored_ids, write_undivided
from unihead_models.data import load_dataset

ALL = set(range(1, 11))


def ids(data, split):
    dataset = load_dataset(data, split)
    return {dataset.ids[index] for index in range(len(dataset))}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A data set with no splits, weights that were copied out of their run, and their fifth."""
    root = tmp_path_factory.mktemp("trained")
    data = write_undivided(root / "data", 10)
    assert status_of(*brief_training(data, root / "run")) == 0
    weights = (root / "run" / "best.safetensors").rename(root / "weights")
    yield data, weights, ids(data, "val")
    shutil.rmtree(root)


@pytest.fixture
def scored(capsys, tmp_path, trained):
    return lambda data, *more: scored_ids(capsys, tmp_path, trained[1], "--data", data, *more)


def test_copied_weights_are_scored_on_their_fifth(trained, scored):
    data, _, fifth = trained
    assert scored(data) == scored(data / "labels.json") == scored(data, "--split", "val") == fifth


def test_training_images_are_scored_on_request(trained, scored):
    data, _, fifth = trained
    assert scored(data, "--split", "all") == ALL
    assert scored(data, "--split", "train") == ALL - fifth


def test_a_data_set_that_has_moved_and_grown(tmp_path, trained, scored):
    data = write_undivided(tmp_path / "data", 30)
    assert scored(data) == ids(data, "val")
    assert scored(data) & ALL == trained[2]


def test_renamed_images(tmp_path, trained, scored):
    data = write_undivided(tmp_path / "data", 10, prefix="photo")
    assert ids(data, "val") - trained[2]
    assert scored(data) == scored(data, "--split", "val") == trained[2]


def test_images_that_were_saved_again_in_place(trained, scored):
    data, _, fifth = trained
    for file in data.glob("*.png"):
        Image.open(file).save(file, compress_level=0)
    try:
        assert scored(data) == fifth
    finally:
        write_undivided(data, 10)


def test_other_images_with_the_same_names_are_scored_whole(tmp_path, scored):
    assert scored(write_undivided(tmp_path / "data", 10, shift=3)) == ALL


def test_a_data_set_that_was_divided_afterwards(tmp_path, trained, scored):
    (tmp_path / "data" / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        labels = write_undivided(tmp_path / "data" / split, 12) / "labels.json"
        labels.rename(tmp_path / "data" / "annotations" / f"instances_{split}.json")
    assert scored(tmp_path / "data") == trained[2] | {11, 12}
    assert len(scored(tmp_path / "data", "--include-trained")) == 12


def test_lists_that_share_files(capsys, tmp_path):
    data, run = write_voc(tmp_path / "data"), tmp_path / "run"
    assert status_of(*brief_training(data, run)) == 0
    assert "--include-trained" in scored_ids(capsys, tmp_path, run, "--data", data)


def test_fine_tuned_weights_remember_their_starts_images(capsys, tmp_path, trained):
    data, weights, fifth = trained
    other, run = write_undivided(tmp_path / "other", 4, shift=3), tmp_path / "run"
    assert status_of(*brief_training(other, run, "--weights", weights)) == 0
    assert scored_ids(capsys, tmp_path, run, "--data", data) == fifth


def test_a_broken_settings_file_is_no_obstacle(tmp_path, trained):
    shutil.copy(trained[1], tmp_path / "best.safetensors")
    (tmp_path / "settings.json").write_text("{")
    assert status_of("eval", tmp_path, "--data", trained[0]) == 0


@pytest.mark.parametrize("prefix", ["scan", "photo"])
def test_a_results_file_scores_as_its_weights_did(capsys, tmp_path, trained, prefix):
    data, results = write_undivided(tmp_path / "data", 10, prefix), tmp_path / "results.json"
    first = unihead(capsys, "eval", trained[1], "--data", data, "--results", results, "--json")
    again = unihead(capsys, "eval", "--detections", results, "--data", data, "--json")
    assert (again.status, again.out) == (0, first.out)


def test_results_that_do_not_list_their_images(capsys, tmp_path, trained):
    data, _, fifth = trained

    def score(images, *more):
        objects = json.loads((data / "labels.json").read_text())["annotations"]
        found = [entry | {"score": 1} for entry in objects if entry["image_id"] in images]
        (file := tmp_path / "results.json").write_text(json.dumps(found))
        outcome = unihead(capsys, "eval", "--detections", file, "--data", data, "--json", *more)
        return outcome.err if outcome.status else json.loads(outcome.out)

    assert (score(fifth)["images"], score(fifth)["AP"]) == (len(fifth), pytest.approx(1))
    assert score(ALL - {1})["images"] == score(fifth, "--split", "all")["images"] == 10
    assert "--split all" in score({min(ALL - fifth)})
    assert score(set())["AP"] == 0
