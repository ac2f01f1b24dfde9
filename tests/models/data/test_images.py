import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from unihead_models.data.images import check_header, image_size, read_image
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
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def white_corners(image):
    corners = np.asarray(image)[[0, 0, -1, -1], [0, -1, 0, -1], 0] > 127
    return [name for name, white in zip(("nw", "ne", "sw", "se"), corners, strict=True) if white]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("labelled", [None, (16, 32)])
def test_exif_rotation_is_applied(tmp_path, suffix, labelled):
    path = write_turned(tmp_path / f"a.{suffix}")
    image = read_image(path, labelled)
    assert (image.size, image_size(path)) == ((16, 32), (16, 32))
    assert white_corners(image) == ["nw", "ne"]


def test_a_half_turn_is_applied_though_both_sizes_fit(tmp_path):
    assert white_corners(read_image(write_turned(tmp_path / "a.jpg", 3), (32, 16))) == ["ne", "se"]


def test_labels_that_fit_only_the_stored_orientation_keep_it(tmp_path):
    assert white_corners(read_image(write_turned(tmp_path / "a.jpg"), (32, 16))) == ["nw", "sw"]


@pytest.mark.parametrize("read", [read_image, check_header])
def test_labels_that_fit_neither_orientation(tmp_path, read):
    with pytest.raises(UserError, match=r"a\.jpg is 16×32 pixels, but its annotation says 64×32"):
        read(write_turned(tmp_path / "a.jpg"), (64, 32))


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
