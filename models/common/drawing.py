"""Pictures of boxes and masks."""

import io
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from unihead_models.common.terminal import printable
from unihead_models.errors import UserError

_GOLDEN_ANGLE = 137.508  # Degrees of hue between classes, which keeps any few far apart.
_MASK_OPACITY = np.uint8(102)  # of 255


def draw_objects(
    image: Image.Image,
    boxes: Sequence[Sequence[float]],
    labels: Sequence[int],
    captions: Sequence[str],
    masks: Iterable[np.ndarray] = (),
) -> Image.Image:
    """Return a copy of an RGB image with captioned xyxy boxes, the first of them on top."""
    image = image.copy()
    for mask, label in zip(masks, labels, strict=False):
        opacity = Image.fromarray(mask * _MASK_OPACITY)
        image.paste(_colour(label), mask=opacity)

    canvas = ImageDraw.Draw(image)
    font = caption_font(max(9, round(max(image.size) / 50)))
    objects = list(zip(boxes, labels, captions, strict=True))[::-1]
    for box, label, _ in objects:
        canvas.rectangle(box, outline=_colour(label), width=max(1, round(max(image.size) / 350)))
    height = sum(font.getmetrics())
    for box, label, caption in objects:
        text = printable(caption)
        width = font.getlength(text) + 2
        left, top = max(0, min(box[0], image.width - width)), max(0, box[1] - height)
        canvas.rectangle((left, top, left + width, top + height), fill=_colour(label))
        canvas.text((left + 1, top), text, fill="black", font=font)
    return image


def encode_image(image: Image.Image, path: Path) -> bytes:
    """Return a picture in the format that the suffix of `path` names."""
    contents = io.BytesIO()
    try:
        image_format = Image.registered_extensions()[path.suffix.lower()]
        image.save(contents, image_format, **({"quality": 92} if image_format == "JPEG" else {}))
    except (KeyError, OSError, ValueError) as error:  # Pillow cannot write RGB in that format.
        raise UserError(f"Cannot write {path}: use a suffix such as .png or .jpg.") from error
    return contents.getvalue()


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
