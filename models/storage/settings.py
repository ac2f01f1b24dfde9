"""Reading a run's `settings.json`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from unihead_models.common.files import read_json
from unihead_models.data import DataOptions, Layout, find_layout
from unihead_models.errors import UserError

SETTINGS = "settings.json"
SETTINGS_VERSION = 3
Settings = dict[str, Any]


def settings_beside(run_or_weights: Path) -> Settings:
    """Return the settings of a run, or of the run that holds a weights file, if it has any."""
    folder = run_or_weights if run_or_weights.is_dir() else run_or_weights.parent
    with suppress(UserError):
        if isinstance(settings := read_json(folder / SETTINGS), dict):
            return settings
    return {}


def version_of(settings: Settings) -> int:
    """Return the format version. The first did not state it."""
    return settings.get("format_version", 1)


def layout_of(settings: Settings) -> Layout | None:
    """Find a run's data set, if it is still where it was."""
    with suppress(UserError, OSError, KeyError, TypeError):
        reading = dict(settings.get("reading", {}))
        if reading.get("images"):
            reading["images"] = Path(reading["images"])
        return find_layout(Path(settings["data"]), DataOptions(**reading))
    return None
