"""The rules that all the splits of a data set share, which follow from its image files."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from unihead_models.data.contrast import Levels, PixelRange, levels_of, range_of
from unihead_models.data.images import read_header, read_values
from unihead_models.data.options import DataOptions
from unihead_models.data.orientation import infer_orientation, orient
from unihead_models.data.records import LabelledImage, Split
from unihead_models.errors import UserError

_THREADS, _CHUNK = 8, 256  # They hide the latency of network storage.
_MEASURED_PIXELS, _FEWEST_MEASURED = 200_000_000, 32

Reader = Callable[[DataOptions], Split]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Survey:
    """Reads a data set's splits, with one orientation and one pixel range for them all."""

    def __init__(self, readers: Mapping[str, Reader], options: DataOptions) -> None:
        self._readers, self._options = readers, options
        self._orientation = (options.orientation, "your choice") if options.orientation else None
        self._pixel_range: PixelRange | None = None

    def read(self, name: str) -> Split:
        """Read a split. The others are read too only if it needs a rule that they share."""
        split = _with_headers(self._readers[name](self._options))
        headers = [image.header for image in split.images if image.header]
        everything = cache(partial(self._everything, self._readers[name], split))
        if any(header.rotation != 1 for header in headers):
            self._orientation = self._orientation or infer_orientation(everything())
            split = orient(split, *self._orientation)
        if any(header.deep for header in headers):
            self._pixel_range = span = self._pixel_range or _measure_range(everything())
            if span:
                note = f"Images of more than 8 bits span {span[0]:g} to {span[1]:g}."
                split = replace(split, pixel_range=span, notes=(*split.notes, note))
        return _in_pixels(split) if split.in_fractions else split

    def _everything(self, used: Reader, its_split: Split) -> list[Split]:
        splits = []
        for read in dict.fromkeys(self._readers.values()):
            with suppress(UserError):  # A broken split is reported when it is loaded itself.
                splits.append(its_split if read == used else _with_headers(read(self._options)))
        return splits


def map_files(read: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Call `read` on each item, in several threads."""
    chunks = [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]
    with ThreadPoolExecutor(_THREADS) as pool:
        done = pool.map(lambda chunk: [read(item) for item in chunk], chunks)
        return [result for chunk in done for result in chunk]


def _with_headers(split: Split) -> Split:
    """Give each image its header. One that cannot be read is reported when the image is checked."""

    def read(image: LabelledImage) -> LabelledImage:
        try:
            return image._replace(header=read_header(image.file))
        except UserError:
            if image.stated_size is None:
                raise
            return image

    return replace(split, images=map_files(read, split.images))


def _in_pixels(split: Split) -> Split:
    images = []
    for image in split.images:
        size = image.size(split.upright)
        images.append(image._replace(objects=[found.scaled(*size) for found in image.objects]))
    return replace(split, images=images, in_fractions=False)


def _measure_range(splits: Sequence[Split]) -> PixelRange | None:
    """Return the range of the images of more than 8 bits, or of an even sample if they are many."""
    headers = {image.file: image.header for split in splits for image in split.images}
    pixels = {file: np.prod(h.stored_size) for file, h in headers.items() if h and h.deep}
    step = min(sum(pixels.values()) // _MEASURED_PIXELS, len(pixels) // _FEWEST_MEASURED)
    levels: list[Levels] = []
    for file in list(pixels)[:: max(1, step)]:
        with suppress(UserError):  # It is reported when it is used.
            levels.append(levels_of(read_values(file)))
    return range_of(levels) if levels else None
