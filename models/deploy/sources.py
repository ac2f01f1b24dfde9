"""The forms in which Python's callers give an image."""

from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from unihead_models.data.contrast import PixelRange, to_8_bits
from unihead_models.data.images import read_image, to_rgb
from unihead_models.errors import UserError

Source = str | PathLike[str] | Image.Image | np.ndarray | Tensor

_TOO_BRIGHT = 2  # Resampling and noise can overshoot 1 a little.


def as_tensor(image: object, pixel_range: PixelRange | None) -> Tensor:
    """Return `(3, H, W)` RGB, as uint8 or in [0, 1]."""
    if isinstance(image, Image.Image):
        return pil_to_tensor(to_rgb(ImageOps.exif_transpose(image), pixel_range))
    if isinstance(image, str | PathLike):
        return pil_to_tensor(read_image(Path(image), pixel_range=pixel_range))
    if isinstance(image, np.ndarray):
        image = _from_array(image, pixel_range)
    if not (isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.numel()):
        raise UserError(
            "An image must be a path, a Pillow image, a (H, W, 3) array or a (3, H, W) tensor."
        )
    if image.dtype == torch.uint8:
        return image
    brightest = image.float().max()
    if not (image.is_floating_point() and brightest <= _TOO_BRIGHT):
        raise UserError(
            "An image tensor or array must be uint8, or floating point in [0, 1]. This one is "
            f"{image.dtype}, with values up to {brightest:g}."
        )
    return image


def as_picture(image: Source, pixel_range: PixelRange | None) -> Image.Image:
    """Return the picture that `as_tensor` sees."""
    pixels = as_tensor(image, pixel_range).cpu()
    return to_pil_image(pixels.float().clamp(0, 1) if pixels.is_floating_point() else pixels)


def _from_array(array: np.ndarray, pixel_range: PixelRange | None) -> Tensor:
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not (is_image and array.size and array.dtype.kind in "uif"):
        raise UserError(
            "An image array must hold numbers, as (H, W, 3) RGB, (H, W, 4) RGBA or (H, W) grey. "
            f"This one is {array.dtype} of shape {array.shape}. Give several images as a list."
        )
    array = np.atleast_3d(array)[..., :3]
    # These are what a file of more than 8 bits decodes to, so they are scaled as it would be.
    is_deep_grey = array.shape[2] == 1 and array.dtype.itemsize == 4
    if array.dtype.str[1:] == "u2" or is_deep_grey:
        array = to_8_bits(array, pixel_range)
    pixels = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(pixels).permute(2, 0, 1).expand(3, -1, -1)
