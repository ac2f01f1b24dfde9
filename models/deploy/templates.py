"""Stand-ins that let the exporter trace a repeated part of a detector once.

The tower runs on five levels, and a transformer has six or nine layers of each kind. Tracing for
any image size takes milliseconds for each operator. So while the detector is traced, each run of
such a part is one placeholder node, whose inputs include the weights. The part is traced by itself,
and its graph then replaces each placeholder.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from unihead_models.detectors.base import Detector, sharing_layers
from unihead_models.parts.transformer.fused import is_stock_layer
from unihead_models.parts.transformer.geometry import TokenLayout
from unihead_models.parts.transformer.layers import LEVELS
from unihead_ops.nn import UniHead
from unihead_ops.nn._recognition import is_stock

DOMAIN = "unihead"


class Template(nn.Module):
    """A part as a function of tensors: its weights, then its inputs.

    Args:
        run: Given a callable that stands for the part, and the inputs, gives the outputs. Each has
            the first input's shape.
        axes: Those of each input that vary with the image's size.

    Attributes:
        example: The arguments of its first call outside the exporter, which must come first.
    """

    def __init__(
        self,
        name: str,
        part: nn.Module,
        run: Callable[..., Sequence[Tensor]],
        axes: Sequence[Sequence[int]],
    ) -> None:
        super().__init__()
        self.name, self._run, self._keys = name, run, [*_weights(part)]
        self._part = (part,)  # Not a child, whose weights the exporter would store.
        self.axes = [*([()] * len(self._keys)), *axes]
        self.example: tuple[Tensor, ...] = ()
        self._outputs = 0

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        weights = dict(zip(self._keys, tensors, strict=False))
        return self._run(
            lambda *inputs: functional_call(self._part[0], weights, inputs),
            *tensors[len(weights) :],
        )

    def stand_for(self, part: nn.Module, *inputs: Tensor) -> Sequence[Tensor]:
        """The outputs of a part like this template's: a placeholder's, inside the exporter."""
        weights, first = [*_weights(part).values()], inputs[0]
        if torch.compiler.is_exporting():
            dtypes, shapes = [first.dtype] * self._outputs, [first.shape] * self._outputs
            return torch.onnx.ops.symbolic_multi_out(
                f"{DOMAIN}::{self.name}",
                [*weights, *inputs],
                dtypes=dtypes,
                shapes=shapes,
                version=1,
            )
        if not self.example:
            copies = (x.clone(memory_format=torch.contiguous_format) for x in inputs)
            self.example = (*(x.detach() for x in weights), *copies)
            self._outputs = len(self(*self.example))
        return [first] * self._outputs  # Only the shapes matter.


def _weights(part: nn.Module) -> dict[str, Tensor]:
    return dict([*part.named_parameters(), *part.named_buffers()])


class _StandIn(nn.Module):
    def __init__(self, part: nn.Module, template: Template) -> None:
        super().__init__()
        self.part, self._stand_for = part, template.stand_for


class _Tower(_StandIn):
    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        classes, boxes = zip(*(self._stand_for(self.part, x) for x in levels), strict=True)
        return [*classes], [*boxes]


def _run_tower(tower: Any, level: Tensor) -> Sequence[Tensor]:
    return [stream for (stream,) in tower([level])]


class _Layer(_StandIn):
    def forward(
        self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor, layout: TokenLayout
    ) -> Tensor:
        maps = [x.new_zeros(shape) for shape in layout.shapes]  # A node's inputs are all tensors.
        padding = [] if layout.padding is None else [layout.padding]
        return self._stand_for(self.part, x, position, references, memory, *maps, *padding)[0]


def _run_layer(layer: Any, *tensors: Tensor) -> Sequence[Tensor]:
    maps, padding = tensors[4 : 4 + LEVELS], tensors[4 + LEVELS :]
    layout = SimpleNamespace(
        shapes=[x.shape for x in maps], padding=padding[0] if padding else None
    )
    return [layer(*tensors[:4], layout)]


_LAYER_AXES = [*[(1,)] * 4, *[(0, 1)] * LEVELS, (1,)]


def with_stand_ins(detector: Detector) -> tuple[Detector, list[Template]]:
    """A twin of `detector` for the exporter, and the templates that it then needs."""
    twin, templates = sharing_layers(detector), {}
    for name, child in detector.named_children():
        if is_stock(child, UniHead):
            templates[name] = Template("tower", child, _run_tower, [(2, 3)])
            setattr(twin, name, _Tower(child, templates[name]))
        elif isinstance(child, nn.ModuleList) and all(map(is_stock_layer, child)):
            stand_ins = nn.ModuleList()
            for layer in child:
                if (kind := f"{layer}{[*_weights(layer)]}") not in templates:
                    templates[kind] = Template(name, layer, _run_layer, _LAYER_AXES)
                stand_ins.append(_Layer(layer, templates[kind]))
            setattr(twin, name, stand_ins)
    return twin, [*templates.values()]
