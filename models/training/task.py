"""A detector, its data and its recipe, as a Lightning module."""

from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.utils.data import DataLoader

from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.loading import Batch, SimilarShapeSampler, training_loader
from unihead_models.data.transforms import Augmentation
from unihead_models.data.variation import Variation
from unihead_models.deploy.detections import Detections
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.evaluation.coco import score_coco
from unihead_models.evaluation.detect import detect_images
from unihead_models.training.recipe import Recipe


class Stopped(Exception):
    """A process was told to stop, and all have done so between two steps."""


class DetectionTask(lightning.LightningModule):
    """Trains `model`, and scores it exactly as `unihead eval` would."""

    def __init__(
        self,
        model: Detector,
        recipe: Recipe,
        train_set: DetectionDataset,
        val_set: DetectionDataset,
        *,
        seed: int,
        workers: int,
        scored_detections: int,
    ) -> None:
        super().__init__()
        self.model = model.train()
        # The average spans the last tenth of the steps so far, and at most 10,000.
        self.average = (
            ModelEmaV3(
                model, 0.9999, use_warmup=True, warmup_gamma=10, warmup_power=1
            ).requires_grad_(False)
            if recipe.average
            else None
        )
        self.recipe = recipe
        self.train_set, self.val_set = train_set, val_set
        self._seed, self._workers = seed, workers
        self._scored_detections = scored_detections
        self.is_told_to_stop = False

    @property
    def product(self) -> Detector:
        """The detector that is scored and saved."""
        return self.model if self.average is None else self.average.module

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        if self.average is not None:
            self.average.update(self.model, self.global_step)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Under a loss scale, Lightning hands a fused optimiser gradients that it cannot clip.
        fused = self.trainer.precision != "16-mixed" and self.device.type != "mps"
        optimizer = self.recipe.optimizer(self.model, fused)
        # A lambda, because the scheduler would put a bound method's attributes in the checkpoint.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: self.recipe.schedule(n))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        if self.recipe.gradient_clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.gradient_clip)

    def train_dataloader(self) -> DataLoader[Batch]:
        sampler = SimilarShapeSampler(
            self.train_set.sizes,
            self.recipe.batch_size,
            seed=self._seed,
            passes=self.trainer.accumulate_grad_batches,
            rank=self.global_rank,
            world_size=self.trainer.world_size,
        )
        # On resuming, workers start to load before Lightning has advanced its epoch.
        sampler.set_epoch(self.global_step // self.recipe.steps_per_epoch)
        recipe = self.recipe
        plain = Augmentation(recipe.image_size, recipe.scaling, recipe.flip)
        variation = Variation.of(recipe.augment, recipe.epochs)
        return training_loader(
            self.train_set, plain, sampler, self._workers, self.device, variation
        )

    def on_train_epoch_start(self) -> None:
        # Dropout then depends on the epoch alone, whether or not the run was resumed.
        entropy = np.random.SeedSequence([self._seed, self.current_epoch, self.global_rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        # The targets stay on the CPU, where the model checks and pads them before they move.
        images = [image.to(device, non_blocking=device.type == "cuda") for image in batch.images]
        return batch._replace(images=images)

    def training_step(self, batch: Batch, batch_index: int) -> dict[str, Tensor]:
        self.stop_together(batch.problem, if_told=True)
        try:
            losses = self.model([image / 255 for image in batch.images], batch.targets)
        except ValueError as error:  # The Hungarian matching refuses NaN.
            raise UserError(self._failure(f"Training failed ({error})", batch)) from error
        parts = {f"loss_{key.removeprefix('loss_')}": part.detach() for key, part in losses.items()}
        return {"loss": torch.stack(list(losses.values())).sum(), **parts}

    def check_loss(self, loss: float, batch: Batch) -> None:
        """Stop every process if this one's loss is not finite."""
        self.stop_together(
            None if np.isfinite(loss) else self._failure(f"The loss is {loss}", batch)
        )

    def stop_together(self, problem: str | None, if_told: bool = False) -> None:
        """Raise in every process if any has a problem, so that none is left waiting.

        With `if_told`, also raise `Stopped` in every process if any `is_told_to_stop`.
        """
        stop = problem is not None or (if_told and self.is_told_to_stop)
        if self.trainer.strategy.reduce_boolean_decision(stop, all=False):
            problem = next(filter(None, self._gather(problem)), None)
            raise UserError(problem) if problem else Stopped

    def validate(self) -> dict[str, float]:
        """Return the validation AP in the first process, and nothing in the others.

        Lightning's own loop would repeat some images to give each process as many.
        """
        for buffer in self.buffers() if self.trainer.world_size > 1 else ():
            dist.broadcast(buffer, src=0)
        indices = range(self.global_rank, len(self.val_set), self.trainer.world_size)
        mine: list[Detections] = []
        problem = None
        self.product.eval()
        try:
            detections = detect_images(self.product, self.val_set, indices, self._workers)
            mine = list(takewhile(lambda _: not self.is_told_to_stop, detections))
        except UserError as error:
            problem = str(error)
        self.model.train()
        self.stop_together(problem, if_told=True)

        shares = self._gather(mine)
        if not self.trainer.is_global_zero:
            return {}
        found = [shares[i % len(shares)][i // len(shares)] for i in range(len(self.val_set))]
        score = partial(
            score_coco, self.val_set, found, by_size=False, limit=self._scored_detections
        )
        scores = score("bbox").average_precisions()
        if self.train_set.with_masks and self.val_set.has_masks:
            masks = score("segm")
            scores["mask_AP"] = masks.average_precisions()["AP"]
        return {name: value or 0.0 for name, value in scores.items()}

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def _failure(self, what: str, batch: Batch) -> str:
        files = ", ".join(Path(self.train_set.files[index]).name for index in batch.indices)
        passes = self.trainer.fit_loop.epoch_loop.batch_idx // self.trainer.accumulate_grad_batches
        step = self.current_epoch * self.recipe.steps_per_epoch + passes + 1
        return (
            f"{what} at step {step} (epoch {self.current_epoch + 1}), on {files}. The files of the "
            "last finished epoch are intact. Check those images' labels, or lower --lr."
        )
