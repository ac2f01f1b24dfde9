"""The folder that `unihead predict` fills. Nothing in it is replaced unless it came from there."""

import os
import time
import zlib
from pathlib import Path
from typing import IO, Any

from PIL import Image

from unihead_models.common.drawing import encode_image
from unihead_models.common.files import read_json, write_json, writing
from unihead_models.errors import UserError

DETECTIONS_FILE = "detections.json"
Record = dict[str, Any]

_SEAL_BYTES, _CHUNK = 24, 1 << 20
_FIRST_FRAME = b'{"frame": 0, "seconds": '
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
    with writing(path) as file:
        file.write(encode_image(image, path))
        file.write(_seal(file, file.tell()))


def seal_video(file: IO[bytes]) -> None:
    """End an MP4 file with the same seal, in a box of the kind that players skip."""
    file.seek(0, os.SEEK_END)
    file.write((8 + _SEAL_BYTES).to_bytes(4, "big") + b"free")
    file.write(_seal(file, file.tell()))


def is_our_picture(path: Path) -> bool:
    """Tell whether a picture or a video is as it was when it was sealed."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _seal(file, path.stat().st_size - _SEAL_BYTES) == file.read()


def frames_path(video: Path) -> Path:
    """Return the file that holds a line of JSON for each frame of an annotated video."""
    return video.with_name(f"{video.name}.jsonl")


def is_our_frames_file(path: Path) -> bool:
    """Tell whether a file starts as a video's detections do."""
    with path.open("rb") as file:
        return file.read(len(_FIRST_FRAME)) == _FIRST_FRAME


def _seal(file: IO[bytes], length: int) -> bytes:
    """Return the seal of a file's first `length` bytes, and leave its position after them."""
    checksum = file.seek(0)
    for start in range(0, length, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, length - start)), checksum)
    return f"unihead predict {checksum:08x}".encode()


def _is_record(value: Any) -> bool:
    has_file = isinstance(value, dict) and isinstance(value.get("file"), str)
    return has_file and ("detections" in value or "frame_detections" in value)


def _place(record: Record) -> str:
    return os.path.abspath(record["file"])  # noqa: PTH100
