"""Image files: finding them, and decoding them to upright 8-bit RGB."""

import os
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from unihead_models.errors import UserError

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.

# Our own limit is lower, and is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(path: str | Path, labelled_size: tuple[int, int] | None = None) -> Image.Image:
    """Decode a file to RGB, upright unless `labelled_size` fits only the way it is stored."""
    with _opened(path) as image:
        if _must_turn(image, path, labelled_size):
            ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)


def image_size(path: str | Path) -> tuple[int, int]:
    """Return a file's upright width and height, from its header alone."""
    with _opened(path) as image:
        return _upright_size(image)


def check_header(path: str | Path, labelled_size: tuple[int, int]) -> None:
    """Raise unless a file starts like an image of the size that its annotation gives."""
    with _opened(path) as image:
        _must_turn(image, path, labelled_size)


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to 8-bit RGB at the same brightness, with none of the file's metadata."""
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion would clip these at 255 instead of scaling them.
        white = 1 if image.mode == "F" else 65535
        grey = np.asarray(image, dtype=np.float32) * (255 / white)
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    image = image.convert("RGB")
    # Saving would reuse a compression or a colour profile that suits only the old mode.
    image.info = {}
    return image


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than the limit of {MAX_PIXELS:,} pixels."
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not a JPEG, PNG, WebP, BMP or TIFF image.") from error
    except Exception as error:  # Damaged files make Pillow's decoders raise many types.
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {reason}.") from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # The base method reads the header alone, while PNG's own decodes the whole image.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def _must_turn(image: Image.Image, path: str | Path, labelled: tuple[int, int] | None) -> bool:
    upright = _upright_size(image)
    if labelled is None or labelled == upright:
        return _orientation(image) != 1
    if labelled == image.size:
        return False
    raise UserError(
        f"{path} is {upright[0]}×{upright[1]} pixels, but its annotation says "
        f"{labelled[0]}×{labelled[1]}. Was it resized after it was labelled?"
    )


def list_files(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return the sorted names of a folder's visible files with one of `suffixes`, in any case."""
    if not _is_folder(folder):
        return []
    with os.scandir(folder) as entries:
        return sorted(
            entry.name
            for entry in entries
            if entry.name.lower().endswith(suffixes)
            and not entry.name.startswith(".")
            and entry.is_file()
        )


def subfolders(folder: Path) -> list[Path]:
    """Return the visible folders in a folder, but for unreadable ones such as lost+found."""
    inside = folder.iterdir() if _can_list(folder) else ()
    return sorted(p for p in inside if not p.name.startswith((".", "__")) and _can_list(p))


def sounds_like_images(folder: Path) -> bool:
    """Tell a folder of pictures by its name, since their masks often have the same file names."""
    return any(word in folder.name.lower() for word in ("image", "img", "photo"))


class FileFinder:
    """Finds the files that annotations name, as the system that wrote the names would.

    Windows writes backslashes, and it and macOS ignore case and Unicode normal form.
    """

    def __init__(self, folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
        self.folder = folder
        self._suffixes = suffixes
        self._listings: dict[str, dict[str, str]] = {}
        self._spellings: dict[Path, dict[str, str]] = {}

    def find(self, name: str) -> str | None:
        """Return the path of `name`, which may lack its suffix or carry another machine's path."""
        if found := self._listing("").get(name):
            return found
        parent, _, base = name.strip().replace("\\", "/").rpartition("/")
        for listing in (self._listing(parent), self._listing("")):
            if found := listing.get(base) or listing.get(_folded(base)):
                return found
        return str(self.folder / name) if os.path.isfile(self.folder / name) else None  # noqa: PTH113

    def _listing(self, parent: str) -> dict[str, str]:
        """Map a folder's spellings to paths. One listing is far cheaper than a `stat` a file."""
        if parent not in self._listings:
            folder = self._subfolder(parent)
            prefix = f"{folder}{os.sep}"
            exact = {name: prefix + name for name in list_files(folder, self._suffixes)}
            stems = {name.rpartition(".")[0]: path for name, path in reversed(exact.items())}
            loose = {_folded(name): path for name, path in (stems | exact).items()}
            self._listings[parent] = loose | stems | exact
        return self._listings[parent]

    def _subfolder(self, name: str) -> Path:
        folder = self.folder
        for part in Path(name).parts:
            if not _is_folder(folder / part):
                if folder not in self._spellings:
                    self._spellings[folder] = {_folded(p.name): p.name for p in subfolders(folder)}
                part = self._spellings[folder].get(_folded(part), part)
            folder /= part
        return folder


def _is_folder(path: Path) -> bool:
    """`Path.is_dir` raises for a path out of reach, such as one in another user's home."""
    return os.path.isdir(path)  # noqa: PTH112


def _can_list(path: Path) -> bool:
    return _is_folder(path) and os.access(path, os.R_OK | os.X_OK)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
