"""The files of a training run. Each is replaced in one step, so each is always whole."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unihead_models.errors import UserError
from unihead_models.files import PARTIAL_SUFFIX, read_json, write_bytes, write_json
from unihead_models.plotting import save_figure
from unihead_models.weights import BEST_WEIGHTS, LAST_WEIGHTS, weights_file

SETTINGS, CHECKPOINT, LOG, PLOT = "settings.json", "resume.ckpt", "log.csv", "progress.png"
_FILES = (CHECKPOINT, BEST_WEIGHTS, LAST_WEIGHTS, LOG, PLOT, SETTINGS)
# Settings that may change when a run resumes. The data is known by its fingerprint instead.
_FREE_SETTINGS = ("data", "machine", "accumulate")

Epoch = dict[str, float]  # One row of the log.


@dataclass(frozen=True)
class RunFolder:
    """The folder of the run with these `settings`."""

    path: Path
    settings: dict[str, Any]
    overwrite: bool = False
    start: Path | None = None  # the run or the weights that it fine-tunes

    def checkpoint_to_resume(self) -> Path | None:
        """Return this run's checkpoint, if it has one. Raise if the folder is another run's."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, and a run needs a folder.")
        present = [name for name in _FILES if (self.path / name).exists()]
        if self.overwrite or not present:
            return None
        if SETTINGS not in present:
            raise self._occupied(f"it has {present[0]} and no {SETTINGS}")
        if changes := self._changes(read_json(self.path / SETTINGS)):
            raise self._occupied("; ".join(changes[:3]))
        if CHECKPOINT in present:
            return self.path / CHECKPOINT
        # Weights come just before the checkpoint, so the first epoch's alone are not a loss.
        if LOG in present and len((self.path / LOG).read_bytes().splitlines()) > 2:
            raise self._occupied(f"its {CHECKPOINT} is gone, so it cannot resume")
        return None

    def open(self) -> None:
        """Clear away what a killed or overwritten run left, and write the settings."""
        stale = list(self.path.glob(f".*{PARTIAL_SUFFIX}"))
        if self.overwrite:
            # Weights that the run starts from stay until its first epoch replaces them.
            needed = self.start and weights_file(self.start).resolve()
            stale += [self.path / n for n in _FILES if (self.path / n).resolve() != needed]
        for file in stale:
            file.unlink(missing_ok=True)
        write_json(self.path / SETTINGS, self.settings, indent=2)

    def write_log(self, history: Sequence[Epoch]) -> None:
        """Write the log of every epoch so far, as a table and as a plot."""
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(history[0])
        writer.writerows([f"{value:.7g}" for value in epoch.values()] for epoch in history)
        write_bytes(self.path / LOG, table.getvalue().encode())
        save_figure(_plot(history), self.path / PLOT)

    def _changes(self, stored: Any) -> list[str]:
        stored = stored if isinstance(stored, dict) else {}
        return [
            f"its {key} is {json.dumps(stored.get(key))}, not {json.dumps(value)}"
            for key, value in json.loads(json.dumps(self.settings)).items()
            if key not in _FREE_SETTINGS and stored.get(key) != value
        ]

    def _occupied(self, reason: str) -> UserError:
        return UserError(
            f"{self.path} holds another run: {reason}. Choose another --out, or pass --overwrite."
        )


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's checkpoints, renamed into place within their folder, and loaded as data only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        contents = io.BytesIO()
        torch.save(checkpoint, contents)
        write_bytes(Path(path), contents.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # Unpickling a damaged file can raise any type.
            raise UserError(
                f"{path} is damaged, or holds more than tensors. Pass --overwrite to start again."
            ) from error


def _plot(history: Sequence[Epoch]) -> Figure:
    figure = Figure(figsize=(10, 3.8))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.14, top=0.9, wspace=0.15)
    panels = {
        "Training loss": [key for key in history[0] if key.startswith("loss")],
        "Validation AP": [key for key in history[0] if "AP" in key],
    }
    epochs = [epoch["epoch"] for epoch in history]
    for axes, (title, keys) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        # TSST has three losses for each of seven outputs, which would bury their sum.
        for key in keys if len(keys) <= 6 else keys[:1]:
            axes.plot(epochs, [epoch[key] for epoch in history], marker=".", label=key)
        axes.set(title=title, xlabel="epoch", ylim=(0, 1 if "AP" in keys else None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
