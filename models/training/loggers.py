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


def open_logger(name: LoggerName, out: Path, settings: Settings, step: int) -> Logger:
    """Return the logger of the run in `out`, which starts or resumes after `step`."""
    out = out.resolve()
    if name == "tensorboard":  # It hides what an overwritten or killed run logged after that.
        return TensorBoardLogger(out, name, "", default_hp_metric=False, purge_step=step + 1)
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


def close_logger(logger: Logger, has_succeeded: bool) -> None:
    """End the tracker's run."""
    logger.finalize("success" if has_succeeded else "failed")
    if isinstance(logger, WandbLogger):  # Or this process's next run would be logged as part of it.
        logger.experiment.finish(exit_code=int(not has_succeeded))
