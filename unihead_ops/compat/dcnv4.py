"""A stand-in for the `DCNv4` package, which cannot be imported without a GPU that it knows.

Its two autograd functions are plain classes here, whose `apply` calls our operators.
"""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from unihead_ops.compat._imports import Extension, provide
from unihead_ops.compat._passes import dcnv3_output
from unihead_ops.nn import DCNv4, MSDeformAttn
from unihead_ops.nn.dcn import split_offset_mask
from unihead_ops.ops.deform_attn import deform_attn_samples


def install() -> None:
    provide(Extension("DCNv4", {}, _package, is_superseded=_is_the_authors))


class DCNv4Function:
    @staticmethod
    def apply(input: Tensor, offset_mask: Tensor, *settings: Any) -> Tensor:
        """The settings are DCNv3's."""
        kernel_h, kernel_w, *_, groups, _channels, _scale, _step, remove_center = settings
        taps = kernel_h * kernel_w - remove_center
        return dcnv3_output(input, *split_offset_mask(offset_mask, groups, taps), *settings)


class FlashDeformAttnFunction:
    @staticmethod
    def apply(
        value: Tensor,
        shapes: Tensor,
        _starts: Tensor,
        samples: Tensor,
        _im2col_step: int,
        points: int = 8,
    ) -> Tensor:
        """`samples` has each head's locations, and then the logits of their weights."""
        count = len(shapes) * points
        locations, logits = samples.split([2 * count, count], dim=3)
        locations, weights = locations.unflatten(3, (count, 2)), logits.softmax(3)
        return deform_attn_samples(value, shapes, locations, weights, [points] * len(shapes))


class FlashDeformAttn(MSDeformAttn):
    """It has the arguments and state dict of Deformable DETR's module."""

    def _reset_parameters(self) -> None:
        self.reset_parameters()


def _is_the_authors(spec: ModuleSpec) -> bool:
    folders = spec.submodule_search_locations or []
    return any(Path(folder, "functions", "dcnv4_func.py").exists() for folder in folders)


def _package() -> dict[str, Any]:
    """Its names, each of which can also be imported from the file that defines it."""
    files: dict[str, dict[str, Any]] = {
        "functions": {
            "dcnv4_func": DCNv4Function,
            "flash_deform_attn_func": FlashDeformAttnFunction,
        },
        "modules": {"dcnv4": DCNv4, "flash_deform_attn": FlashDeformAttn},
    }
    names: dict[str, Any] = {}
    for folder, classes in files.items():
        exported = {x.__name__: x for x in classes.values()}
        inside = {file: _module(f"{folder}.{file}", {x.__name__: x}) for file, x in classes.items()}
        names |= {folder: _module(folder, exported | inside), **exported}
    return names


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    module = sys.modules[f"DCNv4.{name}"] = ModuleType(f"DCNv4.{name}")
    vars(module).update(contents)
    return module
