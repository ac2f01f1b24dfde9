"""`resume.ckpt`: Lightning's checkpoint, with the model's card and the run's settings added."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from unihead_models.common.files import write_bytes
from unihead_models.errors import UserError
from unihead_models.storage.card import ModelCard
from unihead_models.storage.pickles import read_checkpoint
from unihead_models.storage.settings import Settings
from unihead_models.training.settings import differences

Checkpoint = dict[str, Any]

_OURS = "unihead"  # A run of format version 1 lacks this entry.
_LIGHTNINGS = {"state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks"}


def add_run(checkpoint: Checkpoint, card: ModelCard, settings: Settings) -> None:
    """Add what resuming needs, so that it depends on no other file."""
    checkpoint[_OURS] = {"card": card.header(), "settings": settings}


def card_in(checkpoint: Checkpoint, path: Path) -> ModelCard | None:
    """Return the card that `add_run` stored."""
    return ModelCard.from_header(checkpoint[_OURS]["card"], path) if _OURS in checkpoint else None


def read_own(path: Path, settings: Settings) -> Checkpoint:
    """Read a checkpoint, as data only. Raise unless the run with `settings` wrote it."""
    advice = "Move it away, choose another --out, or pass --overwrite to start again."
    try:
        checkpoint = read_checkpoint(path)
    except UserError as error:
        raise UserError(f"{error} {advice}") from error
    is_lightnings = isinstance(checkpoint, dict) and checkpoint.keys() >= _LIGHTNINGS
    if not (is_lightnings and "history" in checkpoint["callbacks"].get("Recorder", ())):
        raise UserError(f"{path} was not written by `unihead train`. {advice}")
    if _OURS in checkpoint and differences(checkpoint[_OURS]["settings"], settings):
        raise UserError(f"{path} belongs to another run. {advice}")
    return checkpoint


class CheckpointIO(TorchCheckpointIO):
    """Writes checkpoints in one step, and hands Lightning the one that `read_own` has read."""

    def __init__(self, resumed: Checkpoint | None) -> None:
        super().__init__()
        self._resumed = resumed or {}

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, *_: Any, **__: Any) -> None:
        contents = io.BytesIO()
        torch.save(checkpoint, contents)
        write_bytes(Path(path), contents.getbuffer())

    def load_checkpoint(self, *_: Any, **__: Any) -> Checkpoint:
        checkpoint = dict(self._resumed)
        self._resumed.clear()  # Or its tensors would stay in memory for the whole run.
        return checkpoint
