"""Listing folders, and finding in one the files that annotations name."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

from unihead_models.errors import UserError

IMAGE_FOLDERS = ("images", "jpegimages", "data")  # what labelling tools call them

_FOREIGN_PATH = re.compile(r"/|\.\./|\w+:/")  # absolute, outside the export, on a drive, or a URL


def list_files(folder: Path, suffixes: tuple[str, ...], nested: bool = False) -> list[str]:
    """Return the sorted names of a folder's visible files with one of `suffixes`, in any case."""
    names = [e.name for e in _entries(folder) if e.name.lower().endswith(suffixes) and e.is_file()]
    for inner in subfolders(folder) if nested else ():
        # A link may lead back to a folder above it.
        if not folder.resolve().is_relative_to(inner.resolve()):
            names += [f"{inner.name}/{name}" for name in list_files(inner, suffixes, nested)]
    return sorted(names)


def subfolders(folder: Path, *names: str) -> list[Path]:
    """Return the visible folders in a folder, or only those with one of the lower-case `names`."""
    inside = [Path(e) for e in _entries(folder) if e.is_dir() and not e.name.startswith("__")]
    readable = (path for path in inside if os.access(path, os.R_OK | os.X_OK))  # Not lost+found.
    return sorted(path for path in readable if not names or path.name.lower() in names)


class FileFinder:
    """Finds the files that annotations name, as the system that wrote the names would.

    Windows writes backslashes, and it and macOS ignore case and Unicode normal form. A name may
    lack its suffix. It may begin with folders that are not here only if it is another machine's
    path, if they end in an image folder's name, or if the user has `given` this folder.
    """

    def __init__(self, folder: Path, suffixes: tuple[str, ...], given: bool = False) -> None:
        self.folder, self._suffixes, self._given = folder, suffixes, given
        self._subfolders = cache(subfolders)
        self._homes: dict[str, Path | None] = {}
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> str | None:
        """Return the path of `name`. Raise if it could be either of two files."""
        name = name.replace("\\", "/")
        foreign = bool(_FOREIGN_PATH.match(name))
        if foreign and not self._given and os.path.isfile(self.folder / name):  # noqa: PTH113
            return str(self.folder / name)
        parent, _, base = name.rpartition("/")
        if parent not in self._homes:
            self._homes[parent] = self._home(parent, self._given or foreign)
        if (home := self._homes[parent]) is None:
            return None
        found = self._listing(home).get(_folded(base), [])
        if base in found:
            return f"{home}{os.sep}{base}"
        found = [file for file in found if file.rpartition(".")[0] == base] or found
        if len(found) > 1:
            raise UserError(f"{name} could be {found[0]} or {found[1]} in {home}. Move one away.")
        if found or os.path.isfile(home / base):  # noqa: PTH113
            return f"{home}{os.sep}{found[0] if found else base}"
        return None

    def lack(self, name: str) -> str:
        """Say that an image is missing."""
        advice = "" if self._given else " (if the images are elsewhere, pass --images DIR)"
        return f"the image {name} is not in {self.folder}{advice}"

    def _home(self, parent: str, foreign: bool) -> Path | None:
        """Return the one folder for the names in `parent`: the longest end of it that is here."""
        parts = [part for part in parent.split("/") if part not in ("", ".")]
        own_names = (*IMAGE_FOLDERS, _folded(self.folder.absolute().name))
        for start in range(len(parts) + 1):
            home: Path | None = self.folder
            for part in parts[start:]:
                home = self._child(home, part) if home and part != ".." else None
            if home and (not start or foreign or _folded(parts[start - 1]) in own_names):
                return home
        return None

    def _child(self, folder: Path, name: str) -> Path | None:
        if os.path.isdir(folder / name):  # noqa: PTH112
            return folder / name
        alike = [path for path in self._subfolders(folder) if _folded(path.name) == _folded(name)]
        return alike[0] if len(alike) == 1 else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        """Group a folder's files by spelling. One listing is far cheaper than a `stat` a file."""
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            for name in list_files(folder, self._suffixes):
                listing[_folded(name)].append(name)
                # A mask such as a.jpg.png must not pass for a.jpg.
                if not (stem := _folded(name.rpartition(".")[0])).endswith(self._suffixes):
                    listing[stem].append(name)
        return self._listings[folder]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError:  # It is absent, or no folder.
        return []


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
