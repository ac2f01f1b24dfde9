"""The results file: one machine's runs by title, and the outcome of each GPU check."""

import json
from pathlib import Path
from typing import Any

COMMITTED = Path(__file__).parents[1] / "results"


def read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"checks": {}, "runs": {}}
    return dict(json.loads(path.read_text(encoding="utf-8")))


def update(path: Path, section: str, name: str, entry: dict[str, Any]) -> None:
    contents = read(path)
    contents[section][name] = entry
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
