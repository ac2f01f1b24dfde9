"""A YOLO data set's `data.yaml`: its classes, and where its splits are."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from unihead_models.common.files import read_bytes
from unihead_models.data.records import class_name
from unihead_models.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
_MAX_BYTES = 4 << 20
_MAX_CLASSES = 100_000
_SPLITS = ("train", "val", "valid", "validation", "test")
_NOTHING = ("", "~", "null", "None")


@dataclass(frozen=True)
class Description:
    """What a `data.yaml` says."""

    file: Path
    root: Path  # its `path`, or its own folder where that leads nowhere
    splits: dict[str, list[str]]  # folders and lists of images, as they are written
    names: dict[int, str]
    keypoint_values: int  # which follow each box in a data set of poses
    from_roboflow: bool

    def locate(self, entry: str, root: Path | None = None) -> Path | None:
        """Return the folder or the list that an entry of a split stands for, under any `root`."""
        written = PureWindowsPath(entry)  # It takes either kind of slash.
        literal = (root or self.root) / written.as_posix()
        parts = [part for part in written.parts[bool(written.anchor) :] if part != ".."]
        inside = (root or self.root).joinpath(*parts)
        if written.anchor:
            if not root and literal.exists():
                return literal
            # Another machine's path. Its last part alone may not tell one split from another.
            ends = (parts[n:] for n in range(len(parts)) if parts[n:] != ["images"])
            return next(filter(Path.exists, ((root or self.root).joinpath(*e) for e in ends)), None)
        if root or self.from_roboflow:  # Its leading ../ may well reach another data set.
            return inside if inside.exists() else None
        found = list({path.resolve(): path for path in (literal, inside) if path.exists()}.values())
        if len(found) > 1:
            raise UserError(
                f"{self.file}: {entry} could be {literal.resolve()} or {inside}. Choose with "
                "--images DIR, where DIR is the folder that the path starts from."
            )
        return found[0] if found else None


def may_be_yolo(file: Path) -> bool:
    """Tell a data set's description from other YAML files."""
    if file.stem.lower() == "data":
        return True
    try:
        return _is_description(_parse(file))
    except UserError:
        return False


def read_description(file: Path) -> Description:
    """Read a `data.yaml`."""
    document = _parse(file)
    if not _is_description(document):
        raise UserError(f"{file} is not a YOLO data set: it needs `names`, and `train` or `val`.")
    try:
        folder = file.absolute().parent
        root = folder / _text(document.get("path", ""), "path").replace("\\", "/")
        splits = {name: _entries(document.get(name, ""), name) for name in _SPLITS}
        points, values = map(int, _entries(document.get("kpt_shape", ""), "kpt_shape") or (0, 0))
        return Description(
            file,
            root if root.is_dir() else folder,
            {name: entries for name, entries in splits.items() if entries},
            _names(document),
            points * values,
            "roboflow" in document,
        )
    except ValueError as error:
        raise UserError(f"{file}: {error}.") from error


def _parse(file: Path) -> Any:
    try:  # This loader leaves every value as text, so a class named no or 007 keeps its name.
        return yaml.load(read_bytes(file, _MAX_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}.") from error


def _is_description(document: Any) -> bool:
    keys = document.keys() if isinstance(document, dict) else set()
    return bool(keys & {"names", "nc"} and keys & set(_SPLITS))


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{key}` holds a list or a map where text should be")
    return value.strip()


def _entries(value: Any, key: str) -> list[str]:
    entries = (_text(entry, key) for entry in (value if isinstance(value, list) else [value]))
    return [entry for entry in entries if entry not in _NOTHING]


def _names(document: dict[str, Any]) -> dict[int, str]:
    names, count = document.get("names"), _text(document.get("nc", ""), "nc")
    if count and not (count.isdecimal() and int(count) <= _MAX_CLASSES):
        raise ValueError(f"`nc` is {count!r}, and not a count of up to {_MAX_CLASSES:,} classes")
    if not names and count:
        names = [f"class {number}" for number in range(int(count))]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not (isinstance(names, dict) and all(key.isdecimal() for key in names)):
        raise ValueError("`names` must be a list, or a map from class numbers to names")
    if count and int(count) != len(names):
        raise ValueError(f"`nc` is {count}, but `names` has {len(names)}")
    for key, name in names.items():
        if not _text(name, "names"):
            raise ValueError(f"class {key} has no name")
    return dict(sorted((int(key), class_name(name)) for key, name in names.items()))
