"""A detector as an ONNX graph, for an image of any size."""

import contextlib
import gc
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime
import torch
import torch.fx.config
from onnxscript import ir, optimizer
from torch import Tensor, nn

from unihead_models.deploy.templates import DOMAIN, Template, with_stand_ins
from unihead_models.detectors.base import Detector

# Large and odd enough that no pyramid level has a side of 1, which tracing would take as fixed.
_TRACED_SIZE = (300, 420)
_passes = ir.passes.common


class Detect(nn.Module):
    """What a file computes: one image's boxes, scores and labels."""

    def __init__(self, detector: Detector, threshold: float | None = None) -> None:
        super().__init__()
        self.detector, self.threshold = detector, threshold

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores, labels = self.detector.detect(image)
        if not self.threshold:
            return boxes, scores, labels
        kept = (scores >= self.threshold).nonzero()[:, 0]
        return boxes[kept], scores[kept], labels[kept]


@torch.no_grad()
def trace(detect: Detect, metadata: dict[str, str], announce: Callable[[str], None]) -> bytes:
    """The ONNX file's contents. `announce` is told of each stage as it starts."""
    twin, templates = with_stand_ins(detect.detector)
    image = torch.zeros(3, *_TRACED_SIZE)
    announce("Tracing the detector for images of any size")
    if templates:
        twin.detect(image)
    model = _export(
        Detect(twin, detect.threshold),
        (image,),
        input_names=["image"],
        output_names=["boxes", "scores", "labels"],
        dynamic_shapes=({1: "height", 2: "width"},),
    )
    for template in templates:
        announce(f"Tracing its {template.name.replace('_', ' ')}")
        function = _function(template)
        model.functions[function.identifier()] = function

    announce("Simplifying the graph")
    _simplify(model)
    model.metadata_props.update(metadata)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    return bytes(ir.to_proto(model).SerializeToString())


def opset() -> int | None:
    """Return the exporter's default, unless the ONNX Runtime at hand could not run that."""
    # It gained `DeformConv` in 1.25. Opset 18 has no such node, and gets gathers instead.
    release = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    return 18 if release < (1, 25) else None


def _export(module: nn.Module, arguments: tuple[Tensor, ...], **options: Any) -> ir.Model:
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), _lean_tracing():
        warnings.simplefilter("ignore")  # They are all about the exporter's own internals.
        program = torch.onnx.export(
            module.eval(),
            arguments,
            opset_version=opset(),
            optimize=False,
            verbose=False,
            **options,
        )
    assert program is not None
    return program.model


@contextlib.contextmanager
def _lean_tracing() -> Iterator[None]:
    """Without each node's stack trace, and without collections, which find little to free."""
    config, was_collecting = torch.fx.config, gc.isenabled()
    before, config.do_not_emit_stack_traces = config.do_not_emit_stack_traces, True
    gc.disable()
    try:
        yield
    finally:
        config.do_not_emit_stack_traces = before
        if was_collecting:
            gc.enable()


def _function(template: Template) -> ir.Function:
    varying = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in template.axes]
    shapes = tuple(varying[: len(template.example)])
    model = _export(template, template.example, dynamic_shapes=(shapes,))
    _passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    _passes.RemoveUnusedNodesPass()(model)
    graph = model.graph
    for name in [*graph.initializers]:  # A function can have none.
        value = graph.initializers.pop(name)
        constant = ir.node("Constant", [], {"value": value.const_value})
        graph.insert_before(graph[0], constant)
        value.replace_all_uses_with(constant.outputs[0])
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:  # A size's name would mean another number in each copy.
                value.shape = ir.Shape([x if isinstance(x, int) else None for x in value.shape])
    return ir.Function(DOMAIN, template.name, graph=graph, attributes=[])


def _simplify(model: ir.Model) -> None:
    """onnxscript's `optimize`, less its rewriting of patterns.

    That takes longer than all the tracing, for fusions that each runtime does as it loads a file.
    """
    _passes.InlinePass()(model)
    optimizer.fold_constants(model)
    ir.passes.Sequential(
        _passes.RemoveUnusedNodesPass(),
        _passes.RemoveUnusedOpsetsPass(),
        _passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        _passes.DeduplicateInitializersPass(),
        _passes.CommonSubexpressionEliminationPass(),
        _passes.OutputFixPass(),
        _passes.NameFixPass(),
    )(model)
