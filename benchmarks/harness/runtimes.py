"""Deformable convolution in the inference runtimes: float32, forward only, on the CPU.

The weight is a constant of the graph, so a runtime may rearrange it before it is timed.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.harness import Contender
from benchmarks.harness.inputs import Arguments

_FEEDS = ("input", "offset", "mask")


def onnx_runtime(levels: Sequence[Arguments]) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def prepare(arguments: Arguments) -> Callable[[], Tensor]:
        session = onnxruntime.InferenceSession(_graph(arguments), options, ["CPUExecutionProvider"])
        feeds = _feeds(arguments)
        return lambda: torch.from_numpy(session.run(None, feeds)[0])

    return _each([prepare(arguments) for arguments in levels])


def openvino(levels: Sequence[Arguments]) -> Contender:
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}

    def prepare(arguments: Arguments) -> Callable[[], Tensor]:
        model = core.compile_model(core.read_model(_graph(arguments)), "CPU", options)
        request, feeds = model.create_infer_request(), _feeds(arguments)
        return lambda: torch.from_numpy(
            request.infer(feeds, share_inputs=True, share_outputs=True)[0]
        )

    return _each([prepare(arguments) for arguments in levels])


def _each(runs: Sequence[Callable[[], Tensor]]) -> Contender:
    return Contender(lambda: [run() for run in runs])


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
        group=input.shape[1] // weight.shape[1],
    )
    constants = {"weight": weight.detach().contiguous(), "bias": torch.zeros(len(weight))}
    initializers = [numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()]
    graph = helper.make_graph([node], "deform_conv", inputs, [output], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return bytes(model.SerializeToString())
