import struct
import zlib

import numpy as np
import pytest

from tests.models.samples import HEIGHT, WIDTH, write_labels, write_pixels
from unihead_models.data import load_dataset
from unihead_models.data.images import read_image, read_values
from unihead_models.errors import UserError


def scene(background, foreground, dtype=np.uint16):
    pixels = np.full((HEIGHT, WIDTH), background, dtype)
    pixels[8:28, 8:40] = foreground
    return pixels


def load(folder, pixels, name="a.tif"):
    write_pixels(folder / name, pixels)
    return load_dataset(write_labels(folder / "labels.json", [name]), "all")


def levels(dataset):
    pixels = dataset.pixels(0)[0]
    return int(pixels[40, 50]), int(pixels[20, 20])


@pytest.mark.parametrize(
    ("name", "dtype", "values", "expected"),
    [
        ("a.png", np.uint16, (7900, 8050), (0, 255)),
        ("a.tif", np.uint16, (100, 4000), (0, 255)),
        ("a.tif", np.int32, (2**30, 2**30 + 20), (0, 255)),
        ("a.tif", np.float32, (-20.5, 36.6), (0, 255)),
        ("a.tif", np.float32, (0.001, 0.002), (0, 255)),
        # Those that fill a usual range keep their brightness.
        ("a.png", np.uint16, (40 * 257, 200 * 257), (40, 200)),
        ("a.tif", np.int32, (40, 200), (40, 200)),
        ("a.tif", np.float32, (0.2, 0.8), (51, 204)),
    ],
)
def test_deep_images_keep_their_contrast(tmp_path, name, dtype, values, expected):
    assert levels(load(tmp_path, scene(*values, dtype), name)) == expected


@pytest.mark.parametrize(
    ("rows", "columns", "stray"),
    [(1, 2, 30000), (1, 2, 12), (4, WIDTH, 0), (4, WIDTH, -9999), (4, 4, np.nan), (4, 4, -3e38)],
)
def test_stray_and_missing_values_do_not_flatten_the_rest(tmp_path, rows, columns, stray):
    pixels = scene(7900, 8050, np.float32)
    pixels[:rows, :columns] = stray
    background, foreground = levels(load(tmp_path, pixels))
    assert foreground - background > 127


def test_one_range_serves_every_split_and_prediction(tmp_path):
    for split, values in (("train", (7000, 7400)), ("val", (7800, 8000))):
        write_pixels(tmp_path / split / "a.png", scene(*values))
        write_labels(tmp_path / "annotations" / f"instances_{split}.json", ["a.png"])
    train, val = (load_dataset(tmp_path, split) for split in ("train", "val"))
    assert train.pixel_range == val.pixel_range == (7000, 8000)
    assert (levels(train), levels(val)) == ((0, 102), (204, 255))
    assert read_image(tmp_path / "val/a.png", pixel_range=train.pixel_range) == val.image(0)
    val.pixel_range = (7800, 8200)
    assert levels(val) == (0, 128)


def test_8_bit_images_are_left_alone(tmp_path):
    dataset = load(tmp_path, scene(40, 50, np.uint8))
    assert (dataset.pixel_range, levels(dataset)) == (None, (40, 50))


def colour_png(values, colour_type=2):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def colour_tiff(values, compression=1, planes=1):
    strip = values.astype("<u2").tobytes()
    strip = strip if compression == 1 else zlib.compress(strip)
    tags = {256: WIDTH, 257: HEIGHT, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3}
    tags |= {279: len(strip), 284: planes}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()]
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4) + strip


@pytest.mark.parametrize("encode", [colour_png, colour_tiff, lambda v: colour_tiff(v, 8)])
def test_12_bit_colour(tmp_path, encode):
    values = np.stack([scene(100, 4000), scene(300, 301), scene(2000, 1000)], axis=2)
    (tmp_path / "a.png").write_bytes(encode(values))
    np.testing.assert_array_equal(read_values(tmp_path / "a.png"), values)
    assert levels(load_dataset(write_labels(tmp_path / "a.json", ["a.png"]), "all")) == (0, 255)


def test_12_bit_grey_with_transparency(tmp_path):
    values = np.stack([scene(100, 4000), scene(65535, 65535)], axis=2)
    (tmp_path / "a.png").write_bytes(colour_png(values, colour_type=4))
    np.testing.assert_array_equal(read_values(tmp_path / "a.png"), values[..., 0])


def test_12_bit_colour_in_planes_is_refused(tmp_path):
    (tmp_path / "a.tif").write_bytes(colour_tiff(np.stack([scene(100, 4000)] * 3), planes=2))
    with pytest.raises(UserError, match=r"a\.tif: .*separate planes"):
        read_image(tmp_path / "a.tif")
