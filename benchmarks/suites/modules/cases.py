"""A random case for a deformable module: how to build it, and what to call it with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.harness import Settings, layers, sizes


class Convolution:
    def __init__(self, draw: sizes.Draw, settings: Settings) -> None:
        self._settings, self._options = settings, sizes.draw_convolution(draw)
        batch, shape = sizes.draw_map(draw, settings, self._options["channels"])
        self.label = sizes.label(batch, shape, self._options)
        arguments = settings.inputs(batch).deform_conv2d(shape, **self._options)
        # A module takes the first one, two or three of these.
        self.tensors = [arguments[name] for name in ("input", "offset", "mask")]

    def build(self, kind: Callable[..., nn.Module]) -> nn.Module:
        options = self._options
        module = kind(
            *(options[name] for name in ("channels", "out_channels", "kernel", "stride")),
            padding=options["kernel"] // 2,
            groups=options["groups"],
        )
        module = layers.with_lively_weights(module)
        return layers.placed(module, self._settings, options["channels_last"])


class Attention:
    """An encoder's queries are the pixels, and refer to points. A decoder's refer to boxes."""

    def __init__(self, draw: sizes.Draw, settings: Settings, is_decoder: bool = False) -> None:
        self._settings = settings
        batch, self.shapes, options = sizes.draw_attention(draw, settings, is_decoder)
        self.heads, self.points = options["heads"], options["points"]
        self.width = self.heads * options["head_size"]
        self.levels = len(self.shapes)
        self.label = sizes.label(batch, self.shapes[0], {"levels": self.levels, **options})

        self.table = torch.tensor(self.shapes, device=settings.device)
        self.starts = self.table.prod(1).cumsum(0) - self.table.prod(1)
        if options["queries"]:
            references = torch.rand(options["queries"], 4) * torch.tensor([1, 1, 0.3, 0.3])
        else:
            centres = ([(torch.arange(n) + 0.5) / n for n in shape] for shape in self.shapes)
            references = torch.cat([torch.cartesian_prod(*yx).flip(1) for yx in centres])
        self.references = references[:, None].repeat(batch, 1, self.levels, 1).to(settings.device)
        inputs = settings.inputs(batch)
        self.query = inputs.normal(batch, len(references), self.width)
        self.value = inputs.normal(batch, int(self.table.prod(1).sum()), self.width)

    def build(self, kind: Callable[..., nn.Module], *arguments: Any, **keywords: Any) -> nn.Module:
        module = layers.with_lively_weights(kind(*arguments, **keywords))
        return layers.placed(module, self._settings)
