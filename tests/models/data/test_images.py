import runpy
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.models.samples import write_pixels
from unihead_models.data import images
from unihead_models.data.images import read_header, read_image
from unihead_models.errors import UserError

ORANGE, GREY = (200, 120, 40), (120, 120, 120)


def in_mode(mode):
    if mode == "I;16":
        return Image.fromarray(np.full((8, 8), 120 * 257, np.uint16))
    return Image.new("RGB", (8, 8), GREY if "L" in mode else ORANGE).convert(
        mode, palette=Image.Palette.ADAPTIVE
    )


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *(("RGB", suffix) for suffix in ("png", "jpg", "webp", "bmp", "tiff")),
        *((mode, "png") for mode in ("L", "LA", "P", "RGBA", "I;16")),
        ("L", "jpg"),
        ("CMYK", "jpg"),
        ("CMYK", "tiff"),
        ("I;16", "tiff"),
    ],
)
def test_every_mode_keeps_its_brightness(tmp_path, mode, suffix):
    in_mode(mode).save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert image.mode == "RGB"
    np.testing.assert_allclose(image.getpixel((4, 4)), GREY if mode[0] in "LI" else ORANGE, atol=3)


def write_turned(path, orientation=6):
    """Stored 32 wide and 16 high, with a white left half. Orientation 6 shows that half on top."""
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, :16] = 255
    return write_pixels(path, pixels, orientation)


def white_corners(image):
    corners = np.asarray(image)[[0, 0, -1, -1], [0, -1, 0, -1], 0] > 127
    return [name for name, white in zip(("nw", "ne", "sw", "se"), corners, strict=True) if white]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    path = write_turned(tmp_path / f"a.{suffix}")
    image = read_image(path)
    assert (image.size, read_header(path).upright_size) == ((16, 32), (16, 32))
    assert white_corners(image) == ["nw", "ne"]


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_either_way_up(tmp_path, suffix, orientation):
    stored = np.arange(24, dtype=np.uint8).reshape(4, 6)
    path = write_pixels(tmp_path / f"a.{suffix}", stored, orientation)
    upright = ImageOps.exif_transpose(
        Image.open(write_pixels(tmp_path / "b.png", stored, orientation))
    )
    np.testing.assert_array_equal(read_image(path).convert("L"), upright)
    np.testing.assert_array_equal(read_image(path, upright=False).convert("L"), stored)
    assert read_header(path).stored_size == (6, 4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tiff"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_image_is_named(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.effect_noise((96, 96), 60).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UserError, match=f"cut.{suffix}"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(path)
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(UserError, match=r"huge\.png has more than the limit of 80,000,000 pixels"):
        read_image(path)


def test_importing_changes_none_of_pillows_settings():
    with warnings.catch_warnings():
        warnings.resetwarnings()
        runpy.run_path(images.__file__)
        assert not warnings.filters
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 12
