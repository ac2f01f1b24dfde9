"""Choosing the values that are black and white in images of more than 8 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PixelRange = tuple[float, float]
# Stands for 0 to 1 in floats and 0 to 65535 in integers, as weights of format version 1 learnt.
RANGE_OF_THE_TYPE: PixelRange = (0.0, 0.0)

_STRAY_SHARE = 0.001  # of an image's pixels at each end, which may be dead or hot
_FILL_VALUES = (-32768, -9999, 0, 65535)  # for borders, and where nothing was measured
_USUAL_WHITES = (1.0, 255.0, 65535.0)


class Levels(NamedTuple):
    """An image's extremes, and those of the bulk of its pixels. NaN where it has none."""

    least: float
    low: float
    high: float
    most: float


def levels_of(values: np.ndarray) -> Levels:
    """Measure one image."""
    values = values[np.abs(values) < 1e30]  # Not NaN, nor the fill value of floats.
    measured = values[~np.isin(values, _FILL_VALUES)]
    low = high = least = most = np.nan
    if measured.size:
        low, high = np.quantile(measured, [_STRAY_SHARE, 1 - _STRAY_SHARE], method="nearest")
    if values.size:
        least, most = values.min(), values.max()
    return Levels(*map(float, (least, low, high, most)))


def range_of(images: Sequence[Levels]) -> PixelRange:
    """Return one range for images, which is the usual one if they fill half of that."""
    (least, low), (high, most) = np.fmin.reduce(images)[:2], np.fmax.reduce(images)[2:]
    if high > low:  # Room for small objects beyond the bulk, but too little to flatten it.
        room = (high - low) / 2
        least, most = max(least, low - room), min(most, high + room)
    for white in _USUAL_WHITES:
        if least >= 0 and most <= white and (most - least >= white / 2 or most == least):
            return 0.0, white
    return (float(least), float(most)) if most > least else (0.0, 1.0)


def to_8_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Scale from `pixel_range`, or without one from the image's own. NaN becomes black."""
    if pixel_range == RANGE_OF_THE_TYPE:
        pixel_range = 0.0, 1.0 if values.dtype.kind == "f" else 65535.0
    black, white = pixel_range or range_of([levels_of(values)])
    exact = values.astype(np.result_type(values.dtype, np.float32))
    scaled = (exact.clip(black, white) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
