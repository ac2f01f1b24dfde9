"""Files that `torch.save` wrote, read as data only."""

import argparse
import pickle
import re
import zipfile
from os import PathLike
from typing import Any

import torch

from unihead_models.errors import UserError


def read_checkpoint(path: str | PathLike[str]) -> Any:
    """Return a file's tensors and plain values. Raise if it is damaged, or would run code."""
    try:
        _check_sums(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # TSST's `args`
            return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:  # A damaged file fails in many ways, from EOFError to KeyError.
        refused = isinstance(error, pickle.UnpicklingError) and re.search(
            r"GLOBAL (\S+)", str(error)
        )
        cause = (
            f"opening it would run {refused[1]}" if refused else "it is damaged, or another kind"
        )
        raise UserError(f"{path} is not a checkpoint of plain tensors: {cause}.") from error


def _check_sums(path: str | PathLike[str]) -> None:
    """`torch.save` stores a CRC of each tensor, unless told not to, and `torch.load` ignores it."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
                raise zipfile.BadZipFile(f"{entry} fails its CRC")
