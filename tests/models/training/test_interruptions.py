"""However a run is stopped, its files stay whole, and it resumes to the same end, bit for bit."""

import errno
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from tests.models.samples import status_of, tiny_training, unihead
from tests.models.training.runs import assert_same_run, read_log
from unihead_models import load
from unihead_models.errors import UserError
from unihead_models.training.checkpoint import read_own
from unihead_models.training.recipe import Recipe


def is_writing_second_checkpoint(run):
    return (run / "resume.ckpt").exists() and any(run.glob(".resume.ckpt.*"))


def has_checkpoint(run):
    return (run / "resume.ckpt").exists()


@pytest.mark.parametrize(
    ("stop", "moment", "workers"),
    [(signal.SIGKILL, is_writing_second_checkpoint, 0), (signal.SIGINT, has_checkpoint, 1)],
    ids=["kill", "ctrl-c"],
)
def test_a_signal(capsys, data, finished, out, stop, moment, workers):
    command = tiny_training(data, out)
    with subprocess.Popen(
        [sys.executable, "-m", "unihead_models", *command],
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore Ctrl-C, and their children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not moment(out):
            time.sleep(0.002)
        process.send_signal(stop)
        errors = process.communicate()[1]
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGINT), errors
    assert "Traceback" not in errors

    load(out)
    assert "Resuming after epoch" in unihead(capsys, *command, "--workers", workers).err
    assert_same_run(out, finished)


def test_a_full_disk(monkeypatch, capsys, data, finished, out):
    def fsync(descriptor):
        if is_writing_second_checkpoint(out):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        outcome = unihead(capsys, *tiny_training(data, out))
    assert outcome.status == 1
    assert "resume.ckpt: No space left on device" in outcome.err
    assert not list(out.glob(".*"))
    assert status_of(*tiny_training(data, out)) == 0
    assert_same_run(out, finished)


@pytest.mark.parametrize("model", ["gfl_unihead_r18", "tsst_r18"])
def test_a_nan_loss_names_its_step_and_images(monkeypatch, capsys, data, out, model):
    # The fourth step, which is the first of the second epoch, wrecks the weights.
    monkeypatch.setattr(Recipe, "schedule", lambda _, step: 1e36 if step == 3 else 1)
    outcome = unihead(capsys, *tiny_training(data, out, model=model))
    assert outcome.status == 1
    assert re.search(r"at step 5 \(epoch 2\), on im\d\.png, im\d\.png", outcome.err)
    assert len(read_log(out)) == 1
    state = torch.load(out / "resume.ckpt", weights_only=True)
    assert state["global_step"] == 3
    assert all(tensor.isfinite().all() for tensor in state["state_dict"].values())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"state_dict": Touch(tmp_path / "ran")}, tmp_path / "resume.ckpt")
    with pytest.raises(UserError, match="not a checkpoint of plain tensors"):
        read_own(tmp_path / "resume.ckpt", {})
    assert not (tmp_path / "ran").exists()
