import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.models.samples import unihead
from tests.models.training.runs import (
    SMALLEST,
    assert_same_run,
    brief_training,
    read_log,
    stopped_after_one_epoch,
    write_times,
)
from unihead_models import evaluate, train
from unihead_models.errors import UserError
from unihead_models.training import loggers
from unihead_models.training.task import DetectionTask

BRIEF = {"from_scratch": True, "epochs": 1, "batch_size": 4, "image_size": (48, 64)}
BRIEF["options"] = {"num_stems": 0, "num_dat": 0, "num_cit": 0}


def test_python_and_the_command_make_the_same_run_stopped_or_not(capsys, tmp_path, data, out):
    more = ["--epochs", 3, "--augment", "strong", "--no-flip"]
    with stopped_after_one_epoch():
        assert unihead(capsys, *brief_training(data, out, *more)).status
    assert "--no-flip" in unihead(capsys, *brief_training(data, out, *more[:-1])).err
    assert "Resuming after epoch 1" in unihead(capsys, *brief_training(data, out, *more)).err
    options = BRIEF | {"epochs": 3, "augment": "strong", "flip": False}
    best = train(SMALLEST, data=str(data), out=str(tmp_path / "python"), **options)
    assert_same_run(tmp_path / "python", out)
    top = max(epoch["AP"] for epoch in read_log(out))
    assert evaluate(best, data)["AP"] == pytest.approx(top, abs=1e-6)
    shutil.rmtree(tmp_path / "python")


def test_the_saved_weights_are_the_moving_average(monkeypatch, data, out):
    steps, step = [], DetectionTask.optimizer_step

    def record(task, *arguments, **keywords):
        step(task, *arguments, **keywords)
        steps.append(task.model.class_predictor.bias.detach().clone())

    monkeypatch.setattr(DetectionTask, "optimizer_step", record)
    train(SMALLEST, data, out, **BRIEF | {"batch_size": 2, "accumulate": 2, "lr": 0.01})
    expected = steps[1].lerp(steps[2], 10 / 11)  # It starts at the second step.
    saved = load_file(out / "last.safetensors")["class_predictor.bias"]
    torch.testing.assert_close(saved, expected, atol=1e-6, rtol=0)
    assert (saved - steps[2]).abs().max() > 1e-4


def test_patience_ends_a_run_until_it_is_raised(monkeypatch, capsys, data, out):
    scores = iter([0, 0, 0.3, 0.3, 0.1])
    monkeypatch.setattr(DetectionTask, "validate", lambda _: {"AP": next(scores)})

    def run(patience):
        return unihead(capsys, *brief_training(data, out, "--epochs", 9, "--patience", patience))

    assert "ends this at epoch 4" in run(1).err
    before = write_times(out)
    assert (run(1).status, write_times(out)) == (0, before)
    assert "ends this at epoch 5" in run(2).err
    (out / "resume.ckpt").unlink()
    assert "Finished" in run(2).err


def test_tensorboard_gets_each_epoch(data, out):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for seed in range(2):
        train(SMALLEST, data, out, **BRIEF, logger="tensorboard", seed=seed, overwrite=True)
    (logged,) = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert (logged.step, logged.value) == (2, pytest.approx(read_log(out)[0]["loss"]))
    assert json.loads((out / "settings.json").read_text())["augment"] == "standard"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1.5}, "--epochs must be at least 1"),
        ({"augment": "wild"}, "paper or standard or strong"),
        ({"image_size": 640}, "a short side and a long side"),
        ({"logger": "mlflow"}, "pip install mlflow"),
    ],
)
def test_a_mistake_is_named_before_any_work(monkeypatch, data, out, options, message):
    monkeypatch.setattr(loggers, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        train(SMALLEST, data, out, **options)
    assert not out.exists()
