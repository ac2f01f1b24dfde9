"""ONNX graphs in the inference runtimes: float32, forward only, on the CPU.

Weights are constants of the graph, and the input's size is fixed, so a runtime may prepare for both
before it is timed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Contender
from benchmarks.harness.inputs import Arguments

_FEEDS = ("input", "offset", "mask")
Feeds = dict[str, np.ndarray]
Run = Callable[[], list[Tensor]]


def in_onnx_runtime(graph: bytes, feeds: Feeds) -> Run:
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for input in onnx.load_from_string(graph).graph.input:
        for axis, size in zip(
            input.type.tensor_type.shape.dim, feeds[input.name].shape, strict=True
        ):
            if axis.dim_param:
                options.add_free_dimension_override_by_name(axis.dim_param, size)
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda: [torch.from_numpy(x) for x in session.run(None, feeds)]


def in_openvino(graph: bytes, feeds: Feeds) -> Run:
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = core.read_model(graph)
    model.reshape({name: list(x.shape) for name, x in feeds.items()})
    request = core.compile_model(model, "CPU", options).create_infer_request()

    def run() -> list[Tensor]:
        outputs = request.infer(feeds, share_inputs=True, share_outputs=True)
        return [torch.from_numpy(x) for x in outputs.to_tuple()]

    return run


def onnx_runtime(levels: Sequence[Arguments]) -> Contender:
    """A deformable convolution on each level."""
    return _each([in_onnx_runtime(_graph(x), _feeds(x)) for x in levels])


def openvino(levels: Sequence[Arguments]) -> Contender:
    """A deformable convolution on each level."""
    return _each([in_openvino(_graph(x), _feeds(x)) for x in levels])


def _each(runs: Sequence[Run]) -> Contender:
    return Contender(lambda: [run()[0] for run in runs])


def _feeds(arguments: Arguments) -> Arguments:
    return {name: arguments[name].detach().contiguous().numpy() for name in _FEEDS}


def _graph(arguments: Arguments) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    input, weight, mask = arguments["input"], arguments["weight"], arguments["mask"]
    shapes = {name: arguments[name].shape for name in _FEEDS}
    shapes["output"] = (len(input), len(weight), *mask.shape[2:])
    *inputs, output = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()
    )
    node = helper.make_node(
        "DeformConv",
        ["input", "weight", "offset", "bias", "mask"],
        ["output"],
        strides=arguments["stride"],
        pads=2 * arguments["padding"],
        offset_group=mask.shape[1] // weight[0, 0].numel(),
        group=input.shape[1] // weight.shape[1],
    )
    constants = {"weight": weight.detach().contiguous(), "bias": torch.zeros(len(weight))}
    initializers = [numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()]
    graph = helper.make_graph([node], "deform_conv", inputs, [output], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return bytes(model.SerializeToString())
