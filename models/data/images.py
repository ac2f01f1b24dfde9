"""Decoding image files to 8-bit RGB."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from unihead_models.data.contrast import PixelRange, to_8_bits
from unihead_models.errors import UserError

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TO_STORED = _TO_UPRIGHT | {6: _TO_UPRIGHT[8], 8: _TO_UPRIGHT[6]}
# Pillow keeps only the high byte of 16-bit colour. Read in the other byte order, that is the low.
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
} | {"LA;16B": "ARGB"}  # which puts the low byte of grey first
_HASHED_TAIL = 32 << 10


class Header(NamedTuple):
    """What an image file says of itself."""

    stored_size: tuple[int, int]  # width, height
    rotation: int  # the EXIF orientation, which is 1 for none
    deep: bool  # whether it has more than 8 bits a value

    @property
    def upright_size(self) -> tuple[int, int]:
        """The width and height after the rotation."""
        width, height = self.stored_size
        return (height, width) if self.rotation >= 5 else (width, height)


def read_header(path: str | Path) -> Header:
    """Describe a file without decoding it."""
    with _opened(path) as image:
        return _header(image)


def read_image(
    path: str | Path, *, pixel_range: PixelRange | None = None, upright: bool = True
) -> Image.Image:
    """Decode a file to RGB, turned as its EXIF orientation says unless `upright` is off."""
    with _opened(path) as image:
        header = _header(image)
        if header.deep:
            rgb = to_rgb(Image.fromarray(to_8_bits(_values(image, path), pixel_range)))
        else:
            rgb = to_rgb(image)
    is_upright = image.format == "TIFF"  # Pillow turns these itself.
    if header.rotation == 1 or is_upright == upright:
        return rgb
    return rgb.transpose((_TO_UPRIGHT if upright else _TO_STORED)[header.rotation])


def read_values(path: str | Path) -> np.ndarray:
    """Decode a file of more than 8 bits to the values that it stores."""
    with _opened(path) as image:
        return _values(image, path)


def to_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> Image.Image:
    """Convert any mode to 8-bit RGB, with none of the file's metadata.

    Values of more than 8 bits are scaled from `pixel_range`, or else from the image's own range.
    """
    if _is_deep_grey(image):  # Pillow's own conversion would clip these at 255.
        image = Image.fromarray(to_8_bits(np.asarray(image), pixel_range))
    elif image.mode == "P":
        image = image.convert("RGBA")
    image = image.convert("RGB")
    # Saving would reuse a compression or a colour profile that suits only the old mode.
    image.info = {}
    return image


def identity(path: str) -> int:
    """Return a 64-bit hash of an image file's contents.

    A change to a compressed picture shows in the file's length or end, so only those are read.
    """
    with _errors_named(path), Path(path).open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        uncompressed = file.read(2) in (b"BM", b"II", b"MM")  # BMP, and TIFF, may be.
        file.seek(0 if uncompressed else max(0, length - _HASHED_TAIL))
        digest = hashlib.sha256(f"{length} ".encode() + file.read()).digest()
    return int.from_bytes(digest[:8], "big")


@contextmanager
def _opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
    with (
        _errors_named(path),
        Path(path).open("rb") as file,
        Image.open(file, formats=_FORMATS) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _errors_named(path: str | Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise UserError(
            f"{path} is not a JPEG, PNG, WebP, BMP or TIFF image that Pillow can read."
        ) from error
    except Exception as error:  # Damaged files make Pillow's decoders raise many types.
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {reason}.") from error


def _header(image: ImageFile.ImageFile) -> Header:
    # The base method reads the header alone, while PNG's own decodes the whole image.
    rotation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    size = image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its `size` is the upright one.
        size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
        if planar and image.mode[:3] == "RGB" and 16 in image.tag_v2[ExifTags.Base.BitsPerSample]:
            raise ValueError("Pillow misreads 16-bit colour in separate planes. Save it as PNG")
    deep = _is_deep_grey(image) or _raw_mode(image) in _LOW_BYTES
    return Header(size, rotation if rotation in _TO_UPRIGHT else 1, deep)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _raw_mode(image: ImageFile.ImageFile) -> object:
    """Return Pillow's name for the way that the file lays out a pixel."""
    arguments = image.tile[0].args if image.tile else None
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _values(image: ImageFile.ImageFile, path: str | Path) -> np.ndarray:
    raw_mode, values = _raw_mode(image), np.asarray(image)
    if _is_deep_grey(image):
        return values.view(np.uint32) if raw_mode == "I;32N" else values  # Pillow's are signed.
    low = _LOW_BYTES[str(raw_mode)]
    with _opened(path) as again:
        again.tile = [
            tile._replace(args=(low, *tile.args[1:]) if isinstance(tile.args, tuple) else low)
            for tile in again.tile
        ]
        whole = values.astype(np.uint16) << 8 | np.asarray(again)
    return whole[..., 0] if raw_mode == "LA;16B" else whole[..., :3]
