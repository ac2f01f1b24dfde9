"""The folder that `unihead predict` fills. Nothing in it is replaced unless it came from there."""

import os
import time
import zlib
from pathlib import Path
from typing import Any

from PIL import Image

from unihead_models.common.drawing import encode_image
from unihead_models.common.files import read_json, write_bytes, write_json
from unihead_models.errors import UserError

DETECTIONS_FILE = "detections.json"
Record = dict[str, Any]

_SECONDS_BETWEEN_WRITES = 5
_MOST_TIME_WRITING = 0.05  # as a share of the time, when the file has grown large


class DetectionsFile:
    """This call's records, and after them those of earlier calls' other images."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / DETECTIONS_FILE
        self.records: list[Record] = []
        self.earlier = {_place(record): record for record in self._read()}
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def add(self, record: Record) -> None:
        """Add an image's record. The file follows every few seconds, in case of a kill."""
        self.records.append(record)
        self.earlier.pop(_place(record), None)
        if time.monotonic() > self._next_write:
            self.write()

    def write(self) -> None:
        """Bring the file up to date."""
        start = time.monotonic()
        write_json(self.path, [*self.records, *self.earlier.values()])
        end = time.monotonic()
        self._next_write = end + max(_SECONDS_BETWEEN_WRITES, (end - start) / _MOST_TIME_WRITING)

    def _read(self) -> list[Record]:
        records = read_json(self.path) if self.path.exists() else []
        if not (isinstance(records, list) and all(map(_is_record, records))):
            raise UserError(f"{self.path} is not from `unihead predict`. Use another folder.")
        return records


def save_picture(image: Image.Image, path: Path) -> None:
    """Write a picture with a seal after its last byte, where decoders do not look.

    Unlike metadata, that fits every format, and is lost if someone edits the picture.
    """
    contents = encode_image(image, path)
    write_bytes(path, contents + _seal(contents))


def is_our_picture(path: Path) -> bool:
    """Tell whether a file is as `save_picture` left it."""
    contents = path.read_bytes() if path.is_file() else b""
    length = len(_seal(b""))
    return contents[-length:] == _seal(contents[:-length])


def _seal(contents: bytes) -> bytes:
    return f"unihead predict {zlib.crc32(contents):08x}".encode()


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("file"), str) and "detections" in value


def _place(record: Record) -> str:
    return os.path.abspath(record["file"])  # noqa: PTH100
