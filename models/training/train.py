"""`unihead train`: from a model's name and a data set to a folder of trained weights."""

import logging
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from unihead_models.data import DetectionDataset, find_layout
from unihead_models.errors import UserError
from unihead_models.evaluation.detect import unknown_classes
from unihead_models.factory import parse_name
from unihead_models.terminal import say
from unihead_models.training import start
from unihead_models.training.machine import Machine
from unihead_models.training.recipe import Recipe, make_recipe
from unihead_models.training.recorder import Recorder
from unihead_models.training.run_folder import RunFolder, SafeCheckpointIO
from unihead_models.training.task import DetectionTask
from unihead_models.weights import BEST_WEIGHTS, ModelCard

_say_once = rank_zero_only(say)


@dataclass(frozen=True)
class Job:
    """What the user asked for. A field that is None gets its default from the recipe."""

    model: str
    data: Path
    out: Path
    train_split: str | None = None
    val_split: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    from_scratch: bool = False
    epochs: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    image_size: tuple[int, int] | None = None
    learning_rate: float | None = None
    seed: int = 0
    overwrite: bool = False


def train(job: Job, machine: Machine) -> None:
    """Train a detector, or resume the same run if `job.out` holds part of it."""
    if job.weights and job.from_scratch:
        raise UserError("Give either --weights or --from-scratch, not both.")
    train_set, val_set = _load_data(job)
    recipe = make_recipe(
        job.model,
        len(train_set),
        epochs=job.epochs,
        batch_size=job.batch_size,
        image_size=job.image_size,
        learning_rate=job.learning_rate,
        batch_multiple=machine.processes * (job.accumulate or 1),
        pretrained=not job.from_scratch,
    )
    passes = job.accumulate or machine.passes(recipe.batch_size, recipe.image_size)
    settings = {
        "model": job.model,
        "options": job.options,
        "start": "scratch" if job.from_scratch else str(job.weights or "ImageNet backbone"),
        "data": str(job.data.resolve()),
        "classes": train_set.classes,
        "train_set": train_set.fingerprint(),
        "val_set": val_set.fingerprint(),
        "seed": job.seed,
        **asdict(recipe),
        "accumulate": passes,
        "machine": asdict(machine),
    }
    folder = RunFolder(job.out, settings, job.overwrite, job.weights)
    checkpoint = folder.checkpoint_to_resume()

    model = _initial_model(job, train_set.classes, recipe, resuming=checkpoint is not None)
    if machine.compile:
        # The parts that map tensors to tensors. Assignment and NMS have data-dependent shapes.
        for name, part in model.named_children():
            if name in ("backbone", "neck", "tower"):
                part.compile(dynamic=True)
    _say_once(
        f"Training {job.model} for {recipe.epochs} epochs of {recipe.steps_per_epoch:,} steps, at "
        f"batch size {recipe.batch_size} and learning rate {recipe.learning_rate:.2g}, on "
        f"{machine.processes} × {machine.device} in precision {machine.precision}."
    )
    task = DetectionTask(model, recipe, train_set, val_set, seed=job.seed, workers=machine.workers)
    recorder = Recorder(task, folder)
    try:
        trainer = _fit(task, recorder, machine, passes, checkpoint)
    except SystemExit as stop:  # Lightning's answer to Ctrl-C, and with status 0 to SIGTERM.
        command = "Without --overwrite, the same" if job.overwrite else "The same"
        _say_once(f"Stopped. {command} command resumes after the last finished epoch.")
        raise KeyboardInterrupt from stop
    if trainer.is_global_zero:
        best = recorder.best_epoch()
        say(
            f"Finished. The best validation AP was {best['AP']:.3f}, at epoch {best['epoch']}: "
            f"{job.out / BEST_WEIGHTS}"
        )


def _load_data(job: Job) -> tuple[DetectionDataset, DetectionDataset]:
    layout = find_layout(job.data)
    _say_once(f"Found {layout}.")
    train_set, val_set = layout.load_for_training(job.train_split, job.val_split)
    if not train_set.classes:
        raise UserError(f"{job.data} names no classes, so there is nothing to learn.")
    train_set.with_masks = parse_name(job.model).family == "mask_rcnn"
    if train_set.with_masks:
        train_set.require_masks(job.model)
    _say_once(
        f"Training on {train_set.name} ({len(train_set):,} images, {train_set.trained_on.sum():,} "
        f"objects, {len(train_set.classes)} classes), validating on {val_set.name} "
        f"({len(val_set):,} images)."
    )
    for problem in dict.fromkeys([*train_set.problems(), *val_set.notes]):
        _say_once(problem)
    if shared := val_set.count_shared_images(train_set):
        _say_once(f"Validation images that are also trained on, which inflates the AP: {shared:,}.")
    if unknown := unknown_classes(train_set.classes, val_set):
        _say_once(f"Classes that only the validation set has: {', '.join(unknown)}.")
    train_set.check_headers()
    val_set.check_headers()
    return train_set, val_set


def _initial_model(job: Job, classes: list[str], recipe: Recipe, resuming: bool) -> nn.Module:
    options = {"freeze_backbone": False, **job.options} if job.from_scratch else job.options
    card = ModelCard(job.model, classes, recipe.image_size, options)
    torch.manual_seed(job.seed)
    if job.weights:
        return start.from_detector(card, job.weights)
    return card.build() if resuming or job.from_scratch else start.from_imagenet(card)


def _fit(
    task: DetectionTask, recorder: Recorder, machine: Machine, passes: int, checkpoint: Path | None
) -> lightning.Trainer:
    # Lightning's notes and advice are about code, which the user of a command has not written.
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        # DDP also compares the strides of axes of length 1, which mean nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        placement = machine.trainer_arguments()
        placement["plugins"].append(SafeCheckpointIO())
        trainer = lightning.Trainer(
            **placement,
            max_epochs=task.recipe.epochs,
            accumulate_grad_batches=passes,
            callbacks=[recorder],
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(task, ckpt_path=checkpoint)
    return trainer
