"""Pictures of boxes and masks."""

import io
import math
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from unihead_models.common.files import write_bytes
from unihead_models.common.terminal import printable
from unihead_models.errors import UserError

SHEET_SAMPLES, SHEET_CELL = 12, 440
_SHEET_COLUMNS, _GAP = 4, 6
_GOLDEN_ANGLE = 137.508  # Degrees of hue between classes, which keeps any few far apart.
_MASK_OPACITY = np.uint8(102)  # of 255


def draw_objects(
    image: Image.Image,
    boxes: Sequence[Sequence[float]],
    labels: Sequence[int],
    captions: Sequence[str],
    masks: Iterable[np.ndarray] = (),
) -> Image.Image:
    """Return a copy of an RGB image with captioned xyxy boxes, the first of them on top.

    A caption that would cover an earlier one moves to another corner, or is left out.
    """
    image = image.copy()
    for mask, label in zip(masks, labels, strict=False):
        opacity = Image.fromarray(mask * _MASK_OPACITY)
        image.paste(_colour(label), mask=opacity)

    canvas = ImageDraw.Draw(image)
    font = caption_font(max(9, round(max(image.size) / 50)))
    for box, label in list(zip(boxes, labels, strict=True))[::-1]:
        canvas.rectangle(box, outline=_colour(label), width=max(1, round(max(image.size) / 350)))
    height = sum(font.getmetrics())
    taken = np.zeros((0, 4))
    for box, label, caption in zip(boxes, labels, captions, strict=True):
        text = printable(caption)
        places = _caption_places(box, font.getlength(text) + 2, height, image.size)
        overlaps = (places[:, None, :2] < taken[:, 2:]) & (taken[:, :2] < places[:, None, 2:])
        if text and len(free := places[~np.any(overlaps.all(2), axis=1)]):
            taken = np.concatenate([taken, free[:1]])
            left, top, right, bottom = free[0].tolist()
            canvas.rectangle((left, top, right - 1, bottom - 1), fill=_colour(label))
            canvas.text((left + 1, top), text, fill="black", font=font)
    return image


def _caption_places(
    box: Sequence[float], width: float, height: int, size: tuple[int, int]
) -> np.ndarray:
    """Return the rectangles at a box's corners that a caption may take, the best first."""
    x0, y0, x1, y1 = box
    corners = [(x, y) for x in (x0, x1 - width) for y in (y0 - height, y0, y1 - height, y1)]
    extent = np.ceil([width, height])
    starts = np.minimum(np.round(corners), size - extent).clip(min=0)
    return np.concatenate([starts, starts + extent], axis=1)


def save_sheet(pictures: Sequence[Image.Image], path: Path) -> None:
    """Write pictures side by side, in rows."""
    count = len(pictures)
    width, height = (max(picture.size[axis] for picture in pictures) + _GAP for axis in (0, 1))
    columns = min(count, _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * width, math.ceil(count / columns) * height), "white")
    for position, picture in enumerate(pictures):
        row, column = divmod(position, columns)
        sheet.paste(picture, (column * width + _GAP // 2, row * height + _GAP // 2))
    write_bytes(path, encode_image(sheet, path))


def encode_image(image: Image.Image, path: Path) -> bytes:
    """Return a picture in the format that the suffix of `path` names."""
    contents = io.BytesIO()
    try:
        image_format = Image.registered_extensions()[path.suffix.lower()]
        image.save(contents, image_format, **({"quality": 92} if image_format == "JPEG" else {}))
    except (KeyError, OSError, ValueError) as error:  # Pillow cannot write RGB in that format.
        raise UserError(f"Cannot write {path}: use a suffix such as .png or .jpg.") from error
    return contents.getvalue()


def check_picture_suffix(path: Path) -> None:
    """Raise now, before the work is done, if `encode_image` could not write to `path`."""
    encode_image(Image.new("RGB", (16, 16)), path)


@cache
def caption_font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which matplotlib ships, unless UNIHEAD_FONT names a file for other scripts."""
    default = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    path = os.environ.get("UNIHEAD_FONT") or str(default)
    try:
        return ImageFont.truetype(path, size)
    except OSError as error:
        raise UserError(f"UNIHEAD_FONT is {path}, which is not a font file.") from error


def _colour(label: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsv({(label * _GOLDEN_ANGLE + 50) % 360:.0f},70%,100%)")
