"""Which files `unihead predict` reads, and where their annotated copies go."""

import os
from collections.abc import Sequence
from pathlib import Path

from unihead_models.common.terminal import counted, first_few, say
from unihead_models.data.folders import list_files
from unihead_models.data.images import IMAGE_SUFFIXES
from unihead_models.deploy.predictions import frames_path, is_our_frames_file, is_our_picture
from unihead_models.deploy.video import VIDEO_SUFFIXES
from unihead_models.errors import UserError

_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)


def is_video(file: Path) -> bool:
    """Tell a video from an image, by its suffix."""
    return file.suffix.lower() in VIDEO_SUFFIXES


def input_files(inputs: Sequence[Path], out: Path) -> list[Path]:
    """Expand folders, with their subfolders, but leave out what an earlier call wrote."""
    files = []
    for path in inputs:
        if not path.is_dir():
            files.append(path)
            continue
        found, skipped = [], []
        for parent, folders, _ in os.walk(path):
            folders[:] = sorted(
                name
                for name in folders
                if not name.startswith(".") and Path(parent, name).resolve() != out.resolve()
            )
            for file in (Path(parent, name) for name in list_files(Path(parent), ("",))):
                if file.suffix.lower() in _SUFFIXES:
                    found.append(file)
                else:
                    skipped.append(str(file.relative_to(path)))
        if skipped:
            say(
                f"Skipped {counted(len(skipped), 'file')} in {path}, of no image or video type "
                f"that can be read: {first_few(skipped, 10)}."
            )
        if not found:
            raise UserError(f"{path} holds no images or videos ({', '.join(_SUFFIXES)}).")
        files += found
    return files


def copy_paths(files: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Mirror the files' folders under `out`, so that equal names do not collide."""
    places = {file.parent.resolve() / file.name: file for file in files}
    folders = [place.parent for place in places if place.exists()]
    root = Path(os.path.commonpath(folders or [out.resolve()]))
    originals = {place.resolve() for place in places}
    copies: dict[Path, Path] = {}
    sources: dict[Path, Path] = {}
    for place, file in places.items():
        copy = out / (place.relative_to(root) if place.exists() else place.name)
        if copy.suffix.lower() not in (".mp4", *IMAGE_SUFFIXES):
            copy = copy.with_name(copy.name + (".mp4" if is_video(file) else ".jpg"))
        if copy.resolve() in originals or (copy.exists() and not is_our_picture(copy)):
            raise _in_the_way(out, f"the {'video' if is_video(file) else 'image'} {copy}")
        if (lines := frames_path(copy)).is_file() and not is_our_frames_file(lines):
            raise _in_the_way(out, str(lines))
        if place.exists() and sources.setdefault(copy, file) != file:
            raise UserError(
                f"{sources[copy]} and {file} would both be drawn to {copy}. Rename one."
            )
        copies[file] = copy
    return copies


def _in_the_way(out: Path, what: str) -> UserError:
    return UserError(f"Writing to {out} would overwrite {what}. Use another folder.")
