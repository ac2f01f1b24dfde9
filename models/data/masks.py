"""COCO's three spellings of a mask, brought to pycocotools' compressed run lengths."""

from typing import Any

import numpy as np
from pycocotools import mask as mask_utils

Rle = dict[str, Any]

# pycocotools walks an outline pixel by pixel, so a wild vertex would exhaust the memory.
_MAX_COORDINATE = 1e6


def to_rle(segmentation: Any, size: tuple[int, int]) -> Rle:
    """Convert polygons, or plain or compressed run lengths, for an image of (width, height)."""
    width, height = size
    try:
        if isinstance(segmentation, dict):
            rle = _from_run_lengths(segmentation, height, width)
        else:
            rle = _from_polygons(segmentation, height, width)
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError("its segmentation is neither polygons nor run lengths") from error
    return _with_text_counts(rle)


def encode_mask(mask: np.ndarray) -> Rle:
    """Compress an (H, W) array of zeros and ones, in a form that JSON can hold."""
    return _with_text_counts(mask_utils.encode(np.asfortranarray(mask, dtype=np.uint8)))


def decode_mask(rle: Rle, size: tuple[int, int] | None = None) -> np.ndarray:
    """Expand run lengths to an (H, W) array of zeros and ones.

    With a (width, height), only the pixels that a nearest-neighbour resize would keep are made.
    """
    height, width = rle["size"]
    columns, rows = map(_nearest, (width, height), size or (width, height))
    kept, copies = np.unique(columns, return_inverse=True)
    # Runs go down the columns. Count the kept pixels that come before each run's end.
    x, y = np.divmod(_expand(_with_text_counts(rle)["counts"]).cumsum(), height)
    before, through = np.searchsorted(kept, x), np.searchsorted(kept, x, side="right")
    ends = before * len(rows) + (through - before) * np.searchsorted(rows, y)
    values = (np.arange(len(ends)) % 2).astype(np.uint8)
    return values.repeat(np.diff(ends, prepend=0)).reshape(len(kept), len(rows))[copies].T


def _nearest(old: int, new: int) -> np.ndarray:
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _with_text_counts(rle: Rle) -> Rle:
    counts = rle["counts"]
    return {"size": rle["size"], "counts": counts if isinstance(counts, str) else counts.decode()}


def _from_run_lengths(segmentation: Rle, height: int, width: int) -> Rle:
    size, counts = [int(side) for side in segmentation["size"]], segmentation["counts"]
    if size != [height, width]:
        raise ValueError(f"its mask's size is {size}, but the image's is {[height, width]}")
    runs = _expand(counts) if isinstance(counts, str) else np.array(counts).astype(np.int64)
    # pycocotools does not check this, and then reads stray memory or loops for ever.
    if runs.ndim != 1 or runs.sum() != height * width or runs.min() < 0:
        raise ValueError("its mask's run lengths do not add up to the image's pixels")
    return mask_utils.frPyObjects({"size": size, "counts": runs}, height, width)


def _expand(text: str) -> np.ndarray:
    """Read compressed run lengths: signed numbers at five bits a character, low bits first."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes & 0x20 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.sum() != len(codes) or not len(codes):
        return np.zeros(0, np.int64)
    places = np.arange(len(codes)) - np.repeat(ends - lengths, lengths)
    runs = np.add.reduceat((codes & 0x1F) << (5 * places), ends - lengths)
    runs -= (codes[ends - 1] & 0x10) << (5 * lengths - 4)
    # From the fourth on, a number is the change since the last run of the same colour.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _from_polygons(polygons: list[Any], height: int, width: int) -> Rle:
    if not isinstance(polygons[0], list):  # One polygon, without the outer list.
        polygons = [polygons]
    outlines = [np.asarray(polygon, dtype=np.float64).ravel() for polygon in polygons]
    if not all(len(xy) % 2 == 0 and (np.abs(xy) < _MAX_COORDINATE).all() for xy in outlines):
        raise ValueError("its polygon is not a list of x, y pixel coordinates")
    # Fewer than three points enclose nothing, and pycocotools would take two for a box.
    enclosing = [outline.tolist() for outline in outlines if len(outline) >= 6]
    if not enclosing:
        if len(outlines) > 2 and all(len(outline) == 2 for outline in outlines):
            raise ValueError("its polygon is a list of points, not [[x, y, x, y, ...]]")
        return _from_run_lengths(
            {"size": [height, width], "counts": [height * width]}, height, width
        )
    return mask_utils.merge(mask_utils.frPyObjects(enclosing, height, width))
