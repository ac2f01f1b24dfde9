"""Lightning's loop, with our own way of stopping it."""

import logging
import signal
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.warnings import PossibleUserWarning

from unihead_models.common.signals import handling
from unihead_models.training.checkpoint import CheckpointIO
from unihead_models.training.machine import Machine
from unihead_models.training.recorder import Recorder
from unihead_models.training.task import DetectionTask, Stopped


class _NoteSigterm(lightning.Callback):
    """Lightning's handler broadcasts, and so hangs if another process is at another collective.

    Ours only sets a flag, which the processes compare at their next step.
    """

    def __init__(self, task: DetectionTask, handlers: ExitStack) -> None:
        self._task, self._handlers = task, handlers

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        trainer._signal_connector.register_signal_handlers = lambda: None

    def on_train_start(self, *_: Any) -> None:
        self._handlers.enter_context(handling(signal.SIGTERM, self._note))

    def _note(self, *_: Any) -> None:
        self._task.is_told_to_stop = True


def fit(
    task: DetectionTask,
    recorder: Recorder,
    machine: Machine,
    passes: int,
    checkpoints: CheckpointIO,
    resume_from: Path | None,
) -> None:
    """Train to the end, or raise `Stopped` after Ctrl-C or SIGTERM."""
    # Lightning's notes and advice are about code, which the user of a command has not written.
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    with warnings.catch_warnings(), ExitStack() as handlers:
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        # DDP also compares the strides of axes of length 1, which mean nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        # After one Ctrl-C, Lightning would leave all others ignored.
        handlers.enter_context(handling(signal.SIGINT, signal.getsignal(signal.SIGINT)))
        placement = machine.trainer_arguments()
        placement["plugins"].append(checkpoints)
        trainer = lightning.Trainer(
            **placement,
            max_epochs=task.recipe.epochs,
            accumulate_grad_batches=passes,
            callbacks=[_NoteSigterm(task, handlers), recorder],
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(task, ckpt_path=resume_from)
        except SystemExit as stop:  # Lightning's answer to Ctrl-C.
            raise Stopped from stop
        except (OSError, EOFError, RuntimeError) as error:
            if not task.is_told_to_stop:
                raise
            raise Stopped from error  # The same signal ended a loader worker, or another process.
