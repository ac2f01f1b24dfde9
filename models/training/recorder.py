"""The callback that shows a run's progress, and records each epoch in its folder."""

import json
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import Logger
from rich.progress import TaskID

from unihead_models.common.terminal import progress_bar, say
from unihead_models.errors import UserError
from unihead_models.storage import weights
from unihead_models.storage.card import card_of
from unihead_models.storage.settings import Settings
from unihead_models.training.checkpoint import Checkpoint, add_run
from unihead_models.training.loggers import close_logger
from unihead_models.training.run_folder import (
    CHECKPOINT,
    Epoch,
    RunFolder,
    best_epoch,
    is_stalled,
)
from unihead_models.training.task import DetectionTask

_SECONDS_BETWEEN_LINES = 60  # Where there is no terminal to draw a bar on.


class Recorder(lightning.Callback):
    """After each epoch: validate, then write the weights, the log and, last, the checkpoint.

    If a run is killed among those writes, it repeats the epoch and writes them all again.
    """

    def __init__(
        self, task: DetectionTask, folder: RunFolder, settings: Settings, logger: Logger | None
    ) -> None:
        self._logger = logger
        self.history: list[Epoch] = []
        self._task, self._folder, self._settings = task, folder, settings
        self._losses: Counter[str] = Counter()
        self._passes = 0
        self._rate = 0.0
        self._epoch_start = self._last_line = self._start = time.monotonic()
        self._first_step = 0
        self._bar = progress_bar(enabled=False)
        self._bar_task = TaskID(0)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def on_save_checkpoint(
        self, trainer: lightning.Trainer, _: Any, checkpoint: Checkpoint
    ) -> None:
        add_run(checkpoint, card_of(self._task.model), json.loads(json.dumps(self._settings)))

    def on_train_start(self, trainer: lightning.Trainer, _: Any) -> None:
        # By now every process has looked at the folder, so the first may change it.
        self._in_first_process(trainer, lambda: self._folder.open(self._settings))
        if self._logger:
            self._logger.log_hyperparams(self._settings)
        recipe = self._task.recipe
        self._start, self._first_step = time.monotonic(), trainer.global_step
        self._bar = progress_bar(enabled=trainer.is_global_zero)
        total = recipe.epochs * recipe.steps_per_epoch
        self._bar_task = self._bar.add_task("Starting", total=total, completed=trainer.global_step)
        if not self._bar.disable:
            self._bar.start()
        if self.history and trainer.is_global_zero:
            say(f"Resuming after epoch {len(self.history)}.")

    def on_train_epoch_start(self, trainer: lightning.Trainer, _: Any) -> None:
        self._losses.clear()
        self._passes = 0
        self._epoch_start = self._last_line = time.monotonic()

    def on_before_optimizer_step(self, trainer: lightning.Trainer, _: Any, optimizer: Any) -> None:
        self._rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: lightning.Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Read after the backward pass is queued, so that a GPU is not left idle for it.
        values = torch.stack([value.float() for value in outputs.values()]).tolist()
        losses: dict[str, Any] = dict(zip(outputs, values, strict=True))
        parts = {name: value for name, value in losses.items() if name != "loss"}
        loss = sum(parts.values())  # Lightning's own is divided by the accumulation.
        self._task.check_loss(loss, batch)
        self._losses.update({"loss": loss, **parts})
        self._passes += 1

        status = f"{self._epoch_name()}  loss {self._losses['loss'] / self._passes:.3f}"
        self._bar.update(self._bar_task, description=status, completed=trainer.global_step)
        overdue = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._bar.disable and overdue and trainer.is_global_zero:
            say(f"{status}  step {trainer.global_step:,}  {self._time_left()}")
            self._last_line = time.monotonic()

    def on_train_epoch_end(self, trainer: lightning.Trainer, _: Any) -> None:
        if not all(parameter.isfinite().all() for parameter in self._task.parameters()):
            raise UserError(
                f"The weights turned NaN at step {trainer.global_step}. The files of the last "
                "finished epoch are intact. Lower --lr."
            )
        self._bar.update(self._bar_task, description=f"{self._epoch_name()}  validating")
        totals = torch.tensor(list(self._losses.values()), device=self._task.device)
        means = (trainer.strategy.reduce(totals, reduce_op="mean") / self._passes).tolist()
        scores = self._task.validate()
        self.history.append(
            {
                "epoch": trainer.current_epoch + 1,
                "step": trainer.global_step,
                "learning_rate": self._rate,
                **dict(zip(self._losses, means, strict=True)),
                **scores,
                "seconds": round(time.monotonic() - self._epoch_start, 1),
            }
        )
        self._in_first_process(trainer, self._write_epoch)
        trainer.save_checkpoint(self._folder.path / CHECKPOINT)
        if trainer.is_global_zero:
            figures = "  ".join(f"{name} {score:.3f}" for name, score in scores.items())
            say(f"{self._epoch_name()}  loss {means[0]:.3f}  {figures}  {self._time_left()}")
        if self._logger:
            self._logger.log_metrics(self.history[-1], trainer.global_step)
        has_stalled = trainer.is_global_zero and is_stalled(self.history, self._settings)
        trainer.should_stop = trainer.strategy.broadcast(has_stalled)

    def on_train_end(self, *_: Any) -> None:
        if self._logger:
            close_logger(self._logger, has_succeeded=True)

    def on_exception(self, *_: Any) -> None:
        self.teardown()
        if self._logger:
            close_logger(self._logger, has_succeeded=False)

    def teardown(self, *_: Any, **__: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _write_epoch(self) -> None:
        if best_epoch(self.history) is self.history[-1]:
            weights.write(self._task.product, self._folder.path / weights.BEST_WEIGHTS)
        weights.write(self._task.product, self._folder.path / weights.LAST_WEIGHTS)
        self._folder.write_log(self.history)

    def _in_first_process(self, trainer: lightning.Trainer, write: Callable[[], None]) -> None:
        problem = None
        try:
            if trainer.is_global_zero:
                write()
        except UserError as error:
            problem = str(error)
        self._task.stop_together(problem)

    def _epoch_name(self) -> str:
        return f"Epoch {self._task.current_epoch + 1}/{self._task.recipe.epochs}"

    def _time_left(self) -> str:
        step, recipe = self._task.global_step, self._task.recipe
        pace = (time.monotonic() - self._start) / max(1, step - self._first_step)
        seconds = pace * (recipe.epochs * recipe.steps_per_epoch - step)
        return f"{timedelta(seconds=round(seconds))} left"
