"""`unihead train`: from a model's name and a data set to a folder of trained weights."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from unihead_models.common.locking import exclusive_use
from unihead_models.common.terminal import counted, say
from unihead_models.data import DetectionDataset, Layout, find_layout
from unihead_models.data.contrast import RANGE_OF_THE_TYPE
from unihead_models.deploy import crowding
from unihead_models.detectors.base import Detector
from unihead_models.detectors.factory import parse_name
from unihead_models.errors import UserError
from unihead_models.evaluation.detect import unknown_classes
from unihead_models.storage.card import ModelCard, card_of, with_card
from unihead_models.storage.seen import SeenImages
from unihead_models.storage.settings import SETTINGS_VERSION, version_of
from unihead_models.storage.version_1 import recall
from unihead_models.storage.weights import load
from unihead_models.training import capacity, start
from unihead_models.training.checkpoint import CheckpointIO, read_own
from unihead_models.training.fit import fit
from unihead_models.training.job import Job
from unihead_models.training.loggers import open_logger
from unihead_models.training.machine import Machine
from unihead_models.training.recipe import make_recipe
from unihead_models.training.recorder import Recorder
from unihead_models.training.run_folder import Epoch, RunFolder, is_stalled
from unihead_models.training.settings import as_it_began, settings_of
from unihead_models.training.task import DetectionTask, Stopped

_say_once = rank_zero_only(say)


def train(
    model: str, data: str | PathLike[str], out: str | PathLike[str] | None = None, **options: Any
) -> Detector:
    """Train the detector named `model`, or resume its run in `out`, and return its best weights.

    `options` are those of `unihead train`, which `Job` lists. `out` is by default runs/MODEL.
    """
    if not isinstance(model, str):
        raise UserError(
            "model is a name, such as 'gfl_unihead_r18'. To start from trained weights, `save` "
            "them and pass weights=PATH."
        )
    job = Job(model, Path(data), Path("runs", model) if out is None else Path(out), **options)
    run(job)
    return load(job.out)


def run(job: Job) -> None:
    """Train a detector, or resume the same run if `job.out` holds part of it."""
    machine = Machine.detect(job.device, job.processes, job.precision, job.workers, job.compile)
    is_first = machine.is_first_process()
    with exclusive_use(job.out) if is_first else nullcontext():
        try:
            _train(job, machine, RunFolder(job.out, job.overwrite, job.weights))
        except Stopped as stop:
            if is_first:  # Were another to fail first, Lightning would kill this one.
                command = "Without --overwrite, the same" if job.overwrite else "The same"
                say(f"Stopped. {command} command resumes after the last finished epoch.")
                raise KeyboardInterrupt from stop


def _train(job: Job, machine: Machine, folder: RunFolder) -> None:
    stored, path = folder.stored_settings(), folder.checkpoint()
    version = version_of(stored) if stored else SETTINGS_VERSION  # A run keeps the one it began on.
    layout = find_layout(job.data, job.reading)
    train_set, val_set = _load_data(job, layout, version)
    recipe = make_recipe(
        job.model,
        len(train_set),
        epochs=job.epochs,
        batch_size=job.batch_size,
        image_size=job.image_size,
        learning_rate=job.lr,
        augment=job.augment,
        flip=job.flip,
        average=job.average,
        batch_multiple=machine.processes * (job.accumulate or 1),
        pretrained=not job.from_scratch,
    )
    if stored and version < SETTINGS_VERSION:
        recipe = as_it_began(recipe, job, stored)
        if job.precision == "auto" and machine.device == "cpu":
            machine = replace(machine, precision="32")
    capacity.check_batch_size(recipe)
    passes = job.accumulate or machine.passes(recipe.batch_size, recipe.image_size)
    limit, scored_limit = _detection_limits(job, train_set, val_set, version)
    settings = settings_of(job, train_set, val_set, recipe, version)
    settings |= {"max_detections": limit, "accumulate": passes, "machine": asdict(machine)}
    if stored:
        folder.check_same_run(stored, settings, list(filter(job.chooses, settings)))
        log = folder.read_log() if job.patience or not path else []
        if is_stalled(log, settings) or (not path and len(log) == recipe.epochs):
            _finish(folder, log, recipe.epochs, None)
            return
        if path:
            settings["start_sha256"] = stored.get("start_sha256")

    checkpoint = read_own(path, settings) if path else None
    options = {"freeze_backbone": False, **job.options} if job.from_scratch else job.options
    if recipe.short_run:
        options = parse_name(job.model).family.short_recipe.options | options
    card = ModelCard(job.model, train_set.classes, recipe.image_size, options)
    torch.manual_seed(job.seed)
    if path and checkpoint:
        model = start.from_checkpoint(card, checkpoint, path)
    elif job.weights:
        model = start.from_detector(card, job.weights)
    else:
        model = card.build() if job.from_scratch else start.from_imagenet(card)
        if recipe.short_run:
            model.ease_start()
    if recipe.short_run:
        model.adapt_to_short_run()
    if card_of(model).seen is None:  # A new run, or a checkpoint of format version 1.
        seen = _seen_images(job, layout, train_set, val_set, version)
        pixel_range = RANGE_OF_THE_TYPE if checkpoint else train_set.pixel_range
        model = with_card(model, max_detections=limit, pixel_range=pixel_range, seen=seen)
    train_set.pixel_range = val_set.pixel_range = card_of(model).pixel_range or val_set.pixel_range
    capacity.check_memory(model, train_set.sizes, recipe, passes, machine)
    if machine.compile:
        # The parts that map tensors to tensors. Assignment and NMS have data-dependent shapes.
        for name, part in model.named_children():
            if name in ("backbone", "neck", "tower"):
                part.compile(dynamic=True)
    _say_once(
        f"Training {job.model} for {counted(recipe.epochs, 'epoch')} of "
        f"{counted(recipe.steps_per_epoch, 'step')}, at batch size {recipe.batch_size} and "
        f"learning rate {recipe.learning_rate:.2g}, with {recipe.augment} augmentation, on "
        f"{machine.processes} × {machine.device} in precision {machine.precision}."
    )
    task = DetectionTask(
        model,
        recipe,
        train_set,
        val_set,
        seed=job.seed,
        workers=machine.workers,
        scored_detections=scored_limit,
    )
    step = checkpoint["global_step"] if checkpoint else 0
    logger = open_logger(job.logger, job.out, settings, step) if job.logger else None
    recorder = Recorder(task, folder, settings, logger)
    fit(task, recorder, machine, passes, CheckpointIO(checkpoint), path)
    _finish(folder, recorder.history, recipe.epochs, task.product)


@rank_zero_only
def _finish(folder: RunFolder, log: list[Epoch], epochs: int, last: Detector | None) -> None:
    if len(log) < epochs:
        say(f"The validation AP has stopped rising, so --patience ends this at epoch {len(log)}.")
    folder.report(log, last)


def _load_data(job: Job, layout: Layout, version: int) -> tuple[DetectionDataset, DetectionDataset]:
    _say_once(f"Found {layout}.")
    train_set, val_set = layout.load_for_training(job.train_split, job.val_split, version)
    if not train_set.classes:
        raise UserError(f"{job.data} names no classes, so there is nothing to learn.")
    train_set.require_objects()
    train_set.with_masks = parse_name(job.model).family.needs_masks
    if train_set.with_masks:
        train_set.require_masks(job.model)
    _say_once(
        f"Training on {train_set.name} ({counted(len(train_set), 'image')}, "
        f"{counted(train_set.trained_on.sum(), 'object')}, "
        f"{counted(len(train_set.classes), 'class')}), validating on {val_set.name} "
        f"({counted(len(val_set), 'image')})."
    )
    for problem in dict.fromkeys([*train_set.problems(), *val_set.notes]):
        _say_once(problem)
    train_set.check_headers()
    val_set.check_headers()
    if shared := val_set.count_shared_images(train_set):
        _say_once(f"Validation images that are also trained on, which inflates the AP: {shared:,}.")
    if unknown := unknown_classes(train_set.classes, val_set):
        _say_once(f"Classes that only the validation set has: {', '.join(unknown)}.")
    if not val_set.trained_on.any():
        _say_once("The validation set has no objects, so its AP is 0, and the last epoch is best.")
    return train_set, val_set


def _detection_limits(
    job: Job, train_set: DetectionDataset, val_set: DetectionDataset, version: int
) -> tuple[int | None, int]:
    """Return the model's limit, and that of validation, which is the one that `eval` takes."""
    if version == 1:  # Its earlier epochs were scored by COCO's rule.
        return job.max_detections, crowding.COCO_LIMIT
    in_val = val_set.most_objects()
    in_any = max(in_val, train_set.most_objects())
    limit = job.max_detections or crowding.limit_for(in_any)
    if note := crowding.describe(in_any, limit or crowding.COCO_LIMIT):
        _say_once(note)
    return limit, job.max_detections or crowding.limit_for(in_val) or crowding.COCO_LIMIT


def _seen_images(
    job: Job, layout: Layout, train_set: DetectionDataset, val_set: DetectionDataset, version: int
) -> SeenImages:
    """Return the images that this run trains on, and that the weights which it starts from were."""
    seen = SeenImages.of(layout, train_set, val_set, version)
    start = recall(job.weights, layout) if job.weights and job.weights.exists() else None
    if start is None or start.seen is None:
        return seen
    if shared := start.seen.among(val_set).sum():
        were = "may have been" if start.doubt else "were"
        _say_once(
            f"Validation images that the starting weights {were} trained on, which inflates the "
            f"AP: {shared:,}."
        )
    return seen if start.doubt else seen.after(start.seen, val_set)
