"""Holding out images for validation, where a data set has none."""

import hashlib
import unicodedata
from dataclasses import replace
from pathlib import PurePath

from unihead_models.data.records import LabelledImage, Split
from unihead_models.errors import UserError

_FIRST_FIFTH = (2**256 // 5).to_bytes(32, "big")  # of all hashes


def hold_out_fifth(split: Split, version: int) -> tuple[Split, Split]:
    """Divide the images about four to one, by a hash of each one's name.

    An image's side depends on no other image, except that each side gets at least one. Version 1
    took exactly a fifth, so its boundary moved as images were added.
    """
    if len(split.images) < 2:
        raise UserError("Holding out images for validation takes at least two images.")
    hashes = [hashlib.sha256(ascii(_key(i, version)).encode()).digest() for i in split.images]
    order = sorted(range(len(hashes)), key=hashes.__getitem__)
    count = round(len(order) / 5) if version == 1 else sum(h < _FIRST_FIFTH for h in hashes)
    count = min(max(1, count), len(order) - 1)
    rest, fifth = ([split.images[i] for i in sorted(p)] for p in (order[count:], order[:count]))
    return replace(split, images=rest), replace(split, images=fifth)


def _key(image: LabelledImage, version: int) -> str:
    stem = PurePath(image.file).stem
    if version == 1:
        return stem
    # Nested folders often repeat their file names.
    folder = [name for name in image.name.replace("\\", "/").split("/")[-2:-1] if name != "."]
    return unicodedata.normalize("NFC", "/".join([*folder, stem]))
