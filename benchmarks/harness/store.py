"""A results file: sections of named entries, such as runs by title and GPU checks by stage."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

COMMITTED = Path(__file__).parents[1] / "results"


def read(path: Path) -> dict[str, dict[str, Any]]:
    """A section that the file lacks is empty, as are all those of a missing file."""
    return defaultdict(dict, json.loads(path.read_text(encoding="utf-8")) if path.exists() else {})


def update(path: Path, section: str, name: str, entry: dict[str, Any]) -> None:
    merge(path, {section: {name: entry}})


def merge(path: Path, additions: Mapping[str, Mapping[str, Any]]) -> None:
    """An entry replaces the file's of the same name, but a run keeps its rows for other cases."""
    contents = read(path)
    for section, entries in additions.items():
        for name, entry in entries.items():
            if section == "runs":
                rows = contents[section].get(name, {"rows": []})["rows"] + entry["rows"]
                latest = {(row["work"], row["case"], row["pass"]): row for row in rows}
                entry = entry | {"rows": list(latest.values())}
            contents[section][name] = entry
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run may be killed at any moment, and must not leave half a file.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)
