"""Data loaders for training and for scoring.

The order of the images and the random changes to each follow from the seed and the epoch alone.
So a run is the same with any number of workers, and can resume with no stored random state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from unihead_models.data.dataset import DetectionDataset, Target
from unihead_models.data.transforms import Augmentation, resize_image
from unihead_models.data.variation import Sample, Variation
from unihead_models.errors import UserError

Draws = list[tuple[int, int, int]]  # For each image of a batch: its index, its seed and the epoch.

_SHAPES_PER_OCTAVE = 3  # Images are alike if their aspect ratios are within 2^(1/3).


class Batch(NamedTuple):
    """Resized uint8 images, which are a quarter the size of floats on their way to the device."""

    indices: list[int]
    images: list[Tensor]
    targets: list[Target]
    # A worker's exception would arrive wrapped in a traceback, so the message travels as data.
    problem: str | None = None


class SimilarShapeSampler(Sampler[Draws]):
    """One process's share of shuffled batches in which images have similar aspect ratios.

    Each batch of `batch_size` is dealt out among the processes, and each share is yielded in
    `passes` pieces. A few repeated images fill the last batch, so every process does equal work.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        batch_size: int,
        *,
        seed: int,
        passes: int = 1,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._shapes = np.round(np.log2(sizes[:, 0] / sizes[:, 1]) * _SHAPES_PER_OCTAVE)
        self._steps = -(-len(sizes) // batch_size)
        self._layout = (self._steps, passes, world_size, batch_size // (passes * world_size), 2)
        self._batch_size, self._passes, self._rank = batch_size, passes, rank
        self._seed, self._epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose batches are yielded."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._steps * self._passes

    def __iter__(self) -> Iterator[Draws]:
        random = np.random.default_rng([self._seed, self._epoch])
        order = random.permutation(len(self._shapes))
        order = order[np.argsort(self._shapes[order], kind="stable")]
        filling = np.resize(order[::-1], self._steps * self._batch_size - len(order))
        order = np.concatenate([order, filling])
        draws = np.stack([order, random.integers(1 << 62, size=len(order))], axis=1)
        for step in draws.reshape(self._layout)[random.permutation(self._steps)]:
            for share in step[:, self._rank]:
                yield [(index, seed, self._epoch) for index, seed in share.tolist()]


@dataclass
class _Batches(Dataset[Batch]):
    dataset: DetectionDataset
    image_size: tuple[int, int]
    augmentation: Augmentation | None
    variation: Variation | None = None

    def __getitem__(self, draws: Draws) -> Batch:
        batch = Batch([index for index, *_ in draws], [], [])
        try:
            for index, seed, epoch in draws:
                if self.augmentation is None:
                    image = resize_image(self.dataset.pixels(index), *self.image_size)
                else:
                    image, target = self._augmented(index, epoch, self.augmentation, Random(seed))
                    batch.targets.append(target)
                batch.images.append(image)
        except UserError as error:
            return batch._replace(problem=str(error))
        return batch

    def _augmented(
        self, index: int, epoch: int, plain: Augmentation, random: Random
    ) -> tuple[Tensor, Target]:
        def sample(index: int) -> Sample:
            return self.dataset.pixels(index), partial(self.dataset.target, index)

        def another() -> Sample:
            return sample(random.randrange(len(self.dataset)))

        if self.variation and self.variation.applies(epoch, random):
            return self.variation(sample(index), another, plain, random)
        return plain(*sample(index), random)


def training_loader(
    dataset: DetectionDataset,
    augmentation: Augmentation,
    sampler: SimilarShapeSampler,
    workers: int,
    device: torch.device,
    variation: Variation | None = None,
) -> DataLoader[Batch]:
    """Load augmented batches with their targets."""
    batches = _Batches(dataset, augmentation.image_size, augmentation, variation)
    return _loader(batches, sampler, workers, device)


def scoring_loader(
    dataset: DetectionDataset,
    image_size: tuple[int, int],
    indices: Sequence[int],
    workers: int,
    device: torch.device,
) -> DataLoader[Batch]:
    """Load images one at a time: padding to a neighbour's size would change their detections."""
    draws = [[(index, 0, 0)] for index in indices]
    return _loader(_Batches(dataset, image_size, None), draws, workers, device)


def _loader(
    batches: _Batches, sampler: Sampler[Draws] | list[Draws], workers: int, device: torch.device
) -> DataLoader[Batch]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        persistent_workers=workers > 0 and batches.augmentation is not None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or the loader would draw from the model's random numbers.
    )
