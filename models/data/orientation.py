"""Whether photos with an EXIF rotation were labelled upright or as stored.

Tools differ, and no format records it. A half turn leaves no trace at all, so one answer serves
the whole data set.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unihead_models.common.choices import Orientation
from unihead_models.data.records import LabelledImage, LabelledObject, Size, Split
from unihead_models.errors import UserError

_OVERHANG = 1.05  # Boxes may stick out of their image a little.

Evidence = Iterator[tuple[Orientation, str]]


def infer_orientation(splits: Sequence[Split]) -> tuple[Orientation, str]:
    """Return the orientation and the evidence for it. Raise if the evidence conflicts."""
    for evidence in (_boxes_and_tools(splits), _sizes(splits)):
        reasons = dict(reversed(list(evidence)))
        if len(reasons) > 1:
            raise UserError(
                f"Photos with an EXIF rotation were labelled upright, by {reasons['upright']}, "
                f"but as stored, by {reasons['stored']}. Choose with --orientation upright or "
                "--orientation stored, and look at the result with `unihead data --sheet`."
            )
        if reasons:
            return reasons.popitem()
    return "upright", "default"


def orient(split: Split, orientation: Orientation, reason: str) -> Split:
    """Return the split as it is read in an orientation, with a note that says so."""
    upright = orientation == "upright"
    stretched = _stretched_polygons(split) if upright else set()
    images = [_unstretch(image) if image.file in stretched else image for image in split.images]
    count = sum(image.header.rotation != 1 for image in images if image.header)
    how = "upright" if upright else "as stored"
    note = f"Photos with an EXIF rotation: {count:,}, read {how}, by {reason} (see --orientation)."
    return replace(split, images=images, upright=upright, notes=(*split.notes, note))


def _on_their_side(split: Split) -> Iterator[tuple[LabelledImage, dict[Orientation, Size]]]:
    """Yield the images whose size depends on the orientation, with both sizes."""
    for image in split.images:
        if (upright := image.size(upright=True)) != (stored := image.size(upright=False)):
            yield image, {"upright": upright, "stored": stored}


def _boxes_and_tools(splits: Sequence[Split]) -> Evidence:
    for split in splits:
        if split.from_label_studio:
            yield "upright", "the name Label Studio"
        stretched = _stretched_polygons(split)
        for image, sizes in _on_their_side(split):
            objects = [o for o in image.objects if not (o.segmentation and image.file in stretched)]
            fitting = [name for name, size in sizes.items() if _fit(objects, size)]
            if len(fitting) == 1:
                yield fitting[0], f"the boxes of {Path(image.file).name}"


def _sizes(splits: Sequence[Split]) -> Evidence:
    for split in splits:
        for image, sizes in _on_their_side(split):
            for name, size in sizes.items():
                if size == image.stated_size:
                    yield name, f"the annotated size of {Path(image.file).name}"


def _fit(objects: Sequence[LabelledObject], size: Size) -> bool:
    width, height = (side * _OVERHANG + 1 for side in size)
    boxes = (found.written_box or found.box for found in objects)
    return all(right <= width and bottom <= height for _, _, right, bottom in boxes)


def _stretched_polygons(split: Split) -> set[str]:
    """Return the files in which Label Studio scaled upright polygons to the stored size.

    It keeps them as percentages, and on export multiplies those by the size that it states.
    """
    if not split.from_label_studio:
        return set()
    files = set()
    for image, sizes in _on_their_side(split):
        polygons = [found for found in image.objects if _is_polygon(found)]
        if polygons and image.stated_size == sizes["stored"]:
            if not _fit(polygons, sizes["stored"]):
                return set()
            files.add(image.file)
    return files


def _is_polygon(found: LabelledObject) -> bool:
    return isinstance(found.segmentation, list)


def _unstretch(image: LabelledImage) -> LabelledImage:
    width, height = image.size(upright=False)

    def correct(found: LabelledObject) -> LabelledObject:
        try:
            return found.scaled(height / width, width / height)._replace(written_box=found.box)
        except (TypeError, ValueError) as error:
            raise UserError(f"{image.file} has a polygon that is not x, y coordinates.") from error

    return image._replace(objects=[correct(o) if _is_polygon(o) else o for o in image.objects])
