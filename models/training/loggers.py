"""Experiment trackers, through Lightning's loggers."""

import hashlib
import json
import os
from importlib.util import find_spec
from pathlib import Path

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from unihead_models.common.choices import LoggerName
from unihead_models.errors import UserError
from unihead_models.storage.settings import Settings

_PROJECT = "unihead"


def check_installed(name: LoggerName) -> None:
    """Raise before any work is done, if the tracker's package is missing."""
    if find_spec(name) is None:
        raise UserError(f"--logger {name} needs its package. Run: pip install {name}")


def open_logger(name: LoggerName, out: Path, settings: Settings) -> Logger:
    """Return the logger of the run in `out`. The tracker's own variables say where it reports."""
    out = out.resolve()
    if name == "tensorboard":
        return TensorBoardLogger(out, name="tensorboard", version="", default_hp_metric=False)
    if name == "wandb":  # With the same id, a resumed run goes on in the same charts.
        run = json.dumps([str(out), settings["model"], settings["train_set"], settings["seed"]])
        identity = hashlib.sha256(run.encode()).hexdigest()[:16]
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        return WandbLogger(name=out.name, save_dir=out, id=identity, project=project)
    return MLFlowLogger(
        experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT),
        run_name=out.name,
        tracking_uri=os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{out / 'mlflow.db'}"),
    )
