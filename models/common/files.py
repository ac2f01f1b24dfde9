"""Reading and writing whole files, with errors that name them."""

import gc
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from unihead_models.errors import UserError

MAX_JSON_BYTES = 4 << 30
PARTIAL_SUFFIX = ".partial"


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a file's contents, unless it is larger than `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than the limit of {limit >> 20:,} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_lines(path: Path, limit: int) -> list[str]:
    """Return a text file's lines, without the spaces around them."""
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return [line.strip() for line in text.splitlines()]


def read_json(path: Path) -> Any:
    """Parse a JSON file."""
    contents = read_bytes(path, MAX_JSON_BYTES)
    try:
        return json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def checksum(path: Path) -> str:
    """Return the SHA-256 of a file."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_bytes(path: Path, contents: bytes | memoryview) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the old one whole."""
    with writing(path) as file:
        file.write(contents)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """As `write_bytes`, for contents that come bit by bit. They can also be read back."""
    with _partial_file(path) as partial:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def check_writable(path: Path) -> None:
    """Raise now, before the work is done, if `write_bytes` could not write to `path`."""
    with _partial_file(path) as partial:
        partial.write_bytes(b"?")


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    partial = path.parent / f".{path.name[:40]}.{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"Cannot write {path}: it exists, and is not a regular file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Write `value` as a JSON file, in one step."""
    write_bytes(path, f"{json.dumps(value, indent=indent)}\n".encode())


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For reading a large file. The collector would walk its millions of objects, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
