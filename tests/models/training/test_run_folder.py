"""What a command does with a folder that holds, or held, a run."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.models.samples import (
    coco_document,
    picture,
    status_of,
    tiny_training,
    unihead,
    write_coco,
)
from tests.models.training.runs import (
    assert_same_run,
    brief_training,
    stopped_after_one_epoch,
    write_times,
    write_undivided,
)
from unihead_models import load, predict
from unihead_models.common.locking import exclusive_use
from unihead_models.storage.settings import SETTINGS_VERSION
from unihead_models.training import capacity
from unihead_models.training.task import DetectionTask

LIGHTNINGS_KEYS = ["state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks"]


@pytest.fixture(scope="module")
def brief(data, tmp_path_factory):
    """A finished run of two epochs, of which the first was the better."""
    out, scores = tmp_path_factory.mktemp("brief"), iter([0.5, 0.2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DetectionTask, "validate", lambda _: {"AP": next(scores)})
        assert status_of(*brief_training(data, out, "--epochs", 2)) == 0
    yield out
    shutil.rmtree(out)


@pytest.fixture
def again(capsys, data, brief, out):
    """Repeats that run's command on a copy of its folder."""
    shutil.copytree(brief, out)
    return lambda *more, data=data: unihead(
        capsys, *brief_training(data, out, "--epochs", 2, *more)
    )


def test_one_command_at_a_time_in_a_folder(again, out):
    before = write_times(out)
    with exclusive_use(out):
        assert "Another `unihead` is writing to" in again("--overwrite").err
    assert write_times(out) == before


def test_a_killed_command_frees_its_folder(tmp_path):
    script = """
import pathlib, sys
from unihead_models.common.locking import exclusive_use
with exclusive_use(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="Another"), exclusive_use(tmp_path):
            pass
        holder.kill()
    with exclusive_use(tmp_path):
        pass


@pytest.mark.parametrize("change", ["masks", "images"])
def test_other_masks_or_images_are_other_data(tmp_path, again, change):
    document = coco_document()
    for entry in document["annotations"] if change == "masks" else ():
        del entry["segmentation"][0][-2:]
    other = write_coco(tmp_path / "data", document)
    for file in other.glob("train/*.png") if change == "images" else ():
        picture().save(file)
    assert "(other images or labels)" in again(data=other).err


def test_a_refusal_names_what_the_user_changed(again, out):
    message = again("--epochs", 500).err.splitlines()[-1]
    assert "its epochs is 2, not 500 (--epochs)" in message
    assert f"--weights {out / 'last.safetensors'}" in message
    assert not any(word in message for word in ("betas", "learning_rate", "--overwrite"))
    assert again("--batch-size", 2).err.splitlines()[-1].count("its ") == 1


def test_removed_weights_get_a_true_message(again, out, brief):
    for name in ("best.safetensors", "last.safetensors"):
        (out / name).unlink()
    outcome = again()
    assert (outcome.status, "Finished" in outcome.err) == (1, False)
    assert "at epoch 1, but those weights have been removed" in outcome.err
    assert not (out / "best.safetensors").exists()
    restored, original = (load(run / "last.safetensors").state_dict() for run in (out, brief))
    torch.testing.assert_close(restored, original, atol=0, rtol=0)


def test_a_finished_run_needs_no_checkpoint(again, out):
    (out / "resume.ckpt").unlink()
    before = write_times(out)
    assert "Finished. The best validation AP was 0.500, at epoch 1" in again().err
    assert write_times(out) == before


@pytest.mark.parametrize(
    "contents",
    [[1], {"model": {}}, {key: {} for key in LIGHTNINGS_KEYS}],
)
def test_another_programs_checkpoint(again, out, contents):
    torch.save(contents, out / "resume.ckpt")
    assert "resume.ckpt was not written by `unihead train`" in again().err


def test_another_runs_checkpoint(again, out, finished):
    shutil.copy(finished / "resume.ckpt", out)
    assert "resume.ckpt belongs to another run" in again().err


def test_a_checkpoint_with_a_damaged_byte(again, out):
    contents = bytearray((out / "resume.ckpt").read_bytes())
    contents[len(contents) // 2] ^= 1
    (out / "resume.ckpt").write_bytes(contents)
    assert "it is damaged" in again().err


def test_a_run_of_a_later_release(again, out):
    settings = json.loads((out / "settings.json").read_text())
    (out / "settings.json").write_text(
        json.dumps(settings | {"format_version": SETTINGS_VERSION + 1})
    )
    assert "Upgrade unihead-ops" in again().err


def test_a_fine_tune_resumes_without_its_starting_weights(capsys, tmp_path, data, brief, out):
    start = tmp_path / "start.safetensors"
    shutil.copy(brief / "best.safetensors", start)
    command, unbroken = (
        brief_training(data, run, "--weights", start, "--epochs", 2)
        for run in (out, tmp_path / "unbroken")
    )
    assert status_of(*unbroken) == 0
    with stopped_after_one_epoch():
        assert "Stopped" in unihead(capsys, *command).err
    start.unlink()
    assert "Resuming after epoch 1" in unihead(capsys, *command).err
    assert_same_run(out, tmp_path / "unbroken")
    shutil.copy(brief / "last.safetensors", start)
    assert "has changed since the run" in unihead(capsys, *command).err.splitlines()[-1]
    shutil.rmtree(tmp_path)


def test_a_pass_that_cannot_fit_is_refused(monkeypatch, capsys, data, out):
    monkeypatch.setattr(capacity, "installed_memory", lambda: 4 << 30)
    outcome = unihead(capsys, *tiny_training(data, out, "--image-size", 3000, 4000))
    assert "GiB of memory, and this machine has 4." in outcome.err
    assert not out.exists()


def test_crowded_data_raises_the_stored_limit(capsys, tmp_path, out):
    crowd = [
        (0, [4 * (n % 15), 4 * (n // 15), 4 * (n % 15) + 3, 4 * (n // 15) + 3]) for n in range(150)
    ]
    data = write_coco(tmp_path, objects=[crowd, crowd[:9]])
    assert "150 objects, so 300 detections" in unihead(capsys, *brief_training(data, out)).err
    assert load(out).limits.max_detections == 300
    assert status_of(*brief_training(data, out, "--max-detections", 170, "--overwrite")) == 0
    assert load(out).limits.max_detections == 170


def test_images_elsewhere_and_their_range_reach_every_command(capsys, tmp_path, out):
    photos, labels = write_undivided(tmp_path / "photos", 5), tmp_path / "a" / "b" / "labels.json"
    labels.parent.mkdir(parents=True)
    (photos / "labels.json").rename(labels)
    for file in photos.iterdir():
        Image.fromarray(np.asarray(Image.open(file)).max(2).astype(np.uint16) + 7000).save(file)
    assert status_of("data", labels, "--images", photos) == 0
    assert status_of(*brief_training(labels, out, "--images", photos)) == 0
    assert status_of("eval", out, "--data", labels, "--images", photos) == 0

    model, seen = load(out), []
    assert model.card.pixel_range == (7040, 7230)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(float(inputs[0][0].mean())))
    Image.fromarray(np.full((48, 64), 7078, np.uint16)).save(flat := tmp_path / "flat.png")
    for image in (flat, Image.open(flat)):
        predict(model, image)
    assert seen == pytest.approx([0.2, 0.2])
