"""The files of a training run. Each is replaced in one step, so each is always whole."""

import csv
import io
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unihead_models.common.files import PARTIAL_SUFFIX, read_json, write_bytes, write_json
from unihead_models.common.plotting import save_figure
from unihead_models.common.terminal import say
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.settings import SETTINGS, SETTINGS_VERSION, Settings, version_of
from unihead_models.storage.weights import BEST_WEIGHTS, LAST_WEIGHTS, weights_file, write
from unihead_models.training.settings import describe, differences

CHECKPOINT, LOG, PLOT = "resume.ckpt", "log.csv", "progress.png"
_FILES = (CHECKPOINT, BEST_WEIGHTS, LAST_WEIGHTS, LOG, PLOT, SETTINGS)

Epoch = dict[str, float]  # One row of the log.


@dataclass(frozen=True)
class RunFolder:
    """The folder that a command was told to train in."""

    path: Path
    overwrite: bool = False
    start: Path | None = None  # the run or the weights that it fine-tunes

    def stored_settings(self) -> Settings | None:
        """Return the settings of the run that is here, unless it is to be overwritten."""
        present = [name for name in _FILES if (self.path / name).exists()]
        if self.overwrite or not present:
            return None
        if SETTINGS not in present:
            raise self._occupied(f"it has {present[0]} and no {SETTINGS}")
        settings = read_json(self.path / SETTINGS)
        if not (isinstance(settings, dict) and "train_set" in settings):
            raise self._occupied(f"its {SETTINGS} is not from `unihead train`")
        if version_of(settings) not in range(1, SETTINGS_VERSION + 1):
            raise UserError(f"{self.path} holds a run of a later release. Upgrade unihead-ops.")
        return settings

    def check_same_run(self, stored: Settings, asked: Settings, given: Collection[str]) -> None:
        """Raise unless the run with the `stored` settings is the one `asked` for, and can go on."""
        changed = differences(stored, asked, given)
        reason = "; ".join(describe(key, stored, asked) for key in changed[:3])
        if changed == ["epochs"] and (self.path / LAST_WEIGHTS).exists():
            raise UserError(
                f"{self.path} holds another run: {reason}. The schedule spans a run, so its length "
                f"is fixed. To train on, pass --weights {self.path / LAST_WEIGHTS} and another "
                "--out."
            )
        if changed:
            raise self._occupied(reason)
        # Weights come just before the checkpoint, so the first epoch's alone are not a loss.
        log = [] if self.checkpoint() else self.read_log()
        if 1 < len(log) < stored["epochs"] and not is_stalled(log, asked):
            raise self._occupied(f"its {CHECKPOINT} is gone, so it cannot resume")
        if self.checkpoint() and self._start_has_changed(stored, asked):
            change = f"{self.start} has changed since the run in {self.path} started from it."
            if len(self.read_log()) == stored["epochs"]:
                raise UserError(f"{change} To start from it again, choose another --out.")
            say(f"{change} That run goes on from its checkpoint.")

    def checkpoint(self) -> Path | None:
        """Return the checkpoint to resume from, if there is one."""
        path = self.path / CHECKPOINT
        return path if path.exists() and not self.overwrite else None

    def open(self, settings: Settings) -> None:
        """Clear away what a killed or overwritten run left, and write the settings."""
        stale = list(self.path.glob(f".*{PARTIAL_SUFFIX}"))
        if self.overwrite:
            # Weights that the run starts from stay until its first epoch replaces them.
            needed = self.start and weights_file(self.start).resolve()
            stale += [self.path / n for n in _FILES if (self.path / n).resolve() != needed]
        for file in stale:
            file.unlink(missing_ok=True)
        write_json(self.path / SETTINGS, settings, indent=2)

    def write_log(self, history: Sequence[Epoch]) -> None:
        """Write the log of every epoch so far, as a table and as a plot."""
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(history[0])
        writer.writerows([f"{value:.7g}" for value in epoch.values()] for epoch in history)
        write_bytes(self.path / LOG, table.getvalue().encode())
        save_figure(_plot(history), self.path / PLOT)

    def read_log(self) -> list[Epoch]:
        """Return the epochs in the log."""
        try:
            with suppress(FileNotFoundError), (self.path / LOG).open(encoding="utf-8") as file:
                rows = list(csv.DictReader(file))
                return [{key: float(row[key]) for key in ("epoch", "AP")} for row in rows]
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            raise self._occupied(f"its {LOG} is not as `unihead train` wrote it") from error
        return []

    def report(self, history: Sequence[Epoch], last_model: Detector | None) -> None:
        """Say how the run ended. Weights that have gone since are written again, if possible."""
        top, best, last = best_epoch(history), self.path / BEST_WEIGHTS, self.path / LAST_WEIGHTS
        for path in (best, last) if top is history[-1] else (last,):
            if last_model is not None and not path.exists():
                write(last_model, path)
                say(f"{path} was missing, and has been written again from the checkpoint.")
        result = f"The best validation AP was {top['AP']:.3f}, at epoch {top['epoch']:.0f}"
        if not best.exists():
            rest = f" {last} holds the last epoch's." if last.exists() else ""
            raise UserError(
                f"The run has ended. {result}, but those weights have been removed.{rest}"
            )
        say(f"Finished. {result}: {best}")

    def _start_has_changed(self, stored: Settings, asked: Settings) -> bool:
        then, now = stored.get("start_sha256"), asked["start_sha256"]
        if not (self.start and then and now):
            return False
        # A run that overwrites the one that it starts from changes those weights itself.
        return then != now and weights_file(self.start).resolve().parent != self.path.resolve()

    def _occupied(self, reason: str) -> UserError:
        has_weights = (self.path / BEST_WEIGHTS).exists()
        tuning = f", with --weights {self.path} to start from that run" if has_weights else ""
        return UserError(
            f"{self.path} holds another run: {reason}. Choose another --out{tuning}, or pass "
            "--overwrite."
        )


def best_epoch(history: Sequence[Epoch]) -> Epoch:
    """Return the epoch with the highest validation AP, and the latest among equals."""
    return max(reversed(history), key=lambda epoch: epoch["AP"])


def is_stalled(history: Sequence[Epoch], settings: Settings) -> bool:
    """Tell whether the validation AP has not risen for the run's `patience` epochs.

    While it is still 0 the run has not begun to learn, or there is nothing to score.
    """
    if not (history and settings["patience"]):
        return False
    top = max(history, key=lambda epoch: epoch["AP"])
    return top["AP"] > 0 and history[-1]["epoch"] - top["epoch"] >= settings["patience"]


def _plot(history: Sequence[Epoch]) -> Figure:
    figure = Figure(figsize=(10, 4.4))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.26, top=0.92, wspace=0.15)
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
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=4, frameon=False)
    return figure
