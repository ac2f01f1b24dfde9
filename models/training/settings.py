"""What a run was started with, and so what makes a command the same run."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from unihead_models.common.files import checksum
from unihead_models.data import DetectionDataset
from unihead_models.errors import UserError
from unihead_models.storage.settings import Settings
from unihead_models.storage.weights import weights_file
from unihead_models.training.job import Job
from unihead_models.training.recipe import Recipe

# These may change when a run resumes. The data is known by its fingerprints instead.
_FREE = ("data", "reading", "machine", "accumulate", "start_sha256", "patience")
# The settings that format version 3 added, with what earlier runs did.
_ADDED: Settings = {"augment": "paper", "flip": True, "average": False, "short_run": False}
# What a user sets, and how. The other settings follow from these.
_CAUSES = {
    "model": "MODEL",
    "options": "--option",
    "start": "--weights or --from-scratch",
    "classes": "--data",
    "train_set": "other images or labels",
    "val_set": "other images or labels",
    "seed": "--seed",
    "image_size": "--image-size",
    "flip": "--no-flip",
}
# These have defaults that follow from the others, so they are causes only if they were given.
_OPTIONAL_CAUSES = {
    "epochs": "--epochs",
    "batch_size": "--batch-size",
    "learning_rate": "--lr",
    "max_detections": "--max-detections",
    "augment": "--augment",
    "average": "--average or --no-average",
}


def settings_of(
    job: Job, train_set: DetectionDataset, val_set: DetectionDataset, recipe: Recipe, version: int
) -> Settings:
    """Return the settings of a run, in a format version."""
    images = job.reading.images
    return {
        **({"format_version": version} if version > 1 else {}),
        "model": job.model,
        "options": job.options,
        "start": "scratch" if job.from_scratch else str(job.weights or "ImageNet backbone"),
        "start_sha256": _checksum(job.weights),
        "data": str(job.data.resolve()),
        "reading": asdict(job.reading) | {"images": images and str(images.resolve())},
        "classes": train_set.classes,
        "train_set": train_set.fingerprint(version),
        "val_set": val_set.fingerprint(version),
        "seed": job.seed,
        "patience": job.patience,
        **asdict(recipe),
    }


def as_it_began(recipe: Recipe, job: Job, stored: Settings) -> Recipe:
    """Give a run of an earlier format version its own defaults, where the rules have changed."""
    changed = ("learning_rate", "rate_factors", "scaling", "gradient_clip")
    earlier = _ADDED | {key: stored[key] for key in changed if key in stored}
    return replace(recipe, **{k: v for k, v in earlier.items() if not job.chooses(k)})


def _checksum(run_or_weights: Path | None) -> str | None:
    with suppress(UserError, OSError):  # It is not needed to resume, and is reported otherwise.
        if run_or_weights:
            return checksum(weights_file(run_or_weights))
    return None


def differences(stored: Settings, asked: Settings, given: Collection[str] = ()) -> list[str]:
    """Return the keys that make `asked` another run: the causes alone, where any is known.

    `given` are the keys whose values the user chose.
    """
    keys = [
        key
        for key, value in json.loads(json.dumps(asked)).items()
        if key not in _FREE and (_ADDED | stored).get(key) != value
    ]
    if (
        "start" in keys
        and Path(str(stored.get("start"))).resolve() == Path(asked["start"]).resolve()
    ):
        keys.remove("start")
    optional = [key for key in keys if key in _OPTIONAL_CAUSES]
    causes = [key for key in keys if key in _CAUSES or (key in optional and key in given)]
    return causes or optional[:1] or keys


def describe(key: str, stored: Settings, asked: Settings) -> str:
    """Say how one setting differs, and what sets it."""
    cause = (_CAUSES | _OPTIONAL_CAUSES).get(key)
    values = (_ADDED | stored).get(key), asked.get(key)
    old, new = (json.dumps(value, ensure_ascii=False)[:200] for value in values)
    return f"its {key} is {old}, not {new}" + (f" ({cause})" if cause else "")
