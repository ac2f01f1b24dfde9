"""`unihead train`: from a model's name and a data set to a folder of trained weights."""

from contextlib import nullcontext
from dataclasses import asdict

import torch
from lightning.pytorch.utilities import rank_zero_only

from unihead_models.common.locking import exclusive_use
from unihead_models.common.terminal import say
from unihead_models.data import DetectionDataset, Layout, find_layout
from unihead_models.data.contrast import RANGE_OF_THE_TYPE
from unihead_models.deploy import crowding
from unihead_models.detectors.factory import parse_name
from unihead_models.errors import UserError
from unihead_models.evaluation.detect import unknown_classes
from unihead_models.storage.card import ModelCard, card_of, with_card
from unihead_models.storage.seen import SeenImages
from unihead_models.storage.settings import SETTINGS_VERSION, version_of
from unihead_models.storage.version_1 import recall
from unihead_models.training import capacity, start
from unihead_models.training.checkpoint import CheckpointIO, read_own
from unihead_models.training.fit import fit
from unihead_models.training.job import Job
from unihead_models.training.machine import Machine
from unihead_models.training.recipe import make_recipe
from unihead_models.training.recorder import Recorder
from unihead_models.training.run_folder import RunFolder
from unihead_models.training.settings import settings_of
from unihead_models.training.task import DetectionTask, Stopped

_say_once = rank_zero_only(say)
_report_once = rank_zero_only(RunFolder.report)


def train(job: Job, machine: Machine) -> None:
    """Train a detector, or resume the same run if `job.out` holds part of it."""
    if job.weights and job.from_scratch:
        raise UserError("Give either --weights or --from-scratch, not both.")
    if job.out.exists() and not job.out.is_dir():
        raise UserError(f"{job.out} is a file, and a run needs a folder.")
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
        learning_rate=job.learning_rate,
        batch_multiple=machine.processes * (job.accumulate or 1),
        pretrained=not job.from_scratch,
    )
    capacity.check_batch_size(recipe)
    passes = job.accumulate or machine.passes(recipe.batch_size, recipe.image_size)
    limit, scored_limit = _detection_limits(job, train_set, val_set, version)
    settings = settings_of(job, train_set, val_set, recipe, version)
    settings |= {"max_detections": limit, "accumulate": passes, "machine": asdict(machine)}
    if stored:
        given = [name for name, value in vars(job).items() if value is not None]
        folder.check_same_run(stored, settings, given)
        if not path and len(log := folder.read_log()) == recipe.epochs:
            _report_once(folder, log, None)
            return
        if path:
            settings["start_sha256"] = stored.get("start_sha256")

    checkpoint = read_own(path, settings) if path else None
    options = {"freeze_backbone": False, **job.options} if job.from_scratch else job.options
    card = ModelCard(job.model, train_set.classes, recipe.image_size, options)
    torch.manual_seed(job.seed)
    if path and checkpoint:
        model = start.from_checkpoint(card, checkpoint, path)
    elif job.weights:
        model = start.from_detector(card, job.weights)
    else:
        model = card.build() if job.from_scratch else start.from_imagenet(card)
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
        f"Training {job.model} for {recipe.epochs} epochs of {recipe.steps_per_epoch:,} steps, at "
        f"batch size {recipe.batch_size} and learning rate {recipe.learning_rate:.2g}, on "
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
    recorder = Recorder(task, folder, settings)
    fit(task, recorder, machine, passes, CheckpointIO(checkpoint), path)
    _report_once(folder, recorder.history, model)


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
        f"Training on {train_set.name} ({len(train_set):,} images, {train_set.trained_on.sum():,} "
        f"objects, {len(train_set.classes)} classes), validating on {val_set.name} "
        f"({len(val_set):,} images)."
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
