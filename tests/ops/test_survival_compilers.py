"""Every operator under PyTorch's compilers and tracers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only

from tests.ops.compare import assert_same, incoming_gradient, run
from tests.ops.recorder import record_operators
from tests.ops.test_survival_inputs import every_case, floats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_opcheck(case, dtype):
    with record_operators() as calls:
        run(case.function, case.arguments(DEVICE, dtype))
    assert {call.is_backward for call in calls} == {False, True}
    for call in calls:

        def leaf(tensor, call=call):
            return tensor.detach().requires_grad_(tensor.requires_grad and not call.is_backward)

        arguments, keywords = tree_map_only(torch.Tensor, leaf, (call.arguments, call.keywords))
        torch.library.opcheck(call.operator, arguments, keywords)


@every_case
def test_compiles_once_for_all_image_sizes(case):
    compiler = CompileCounterWithBackend("inductor")
    compiled = torch.compile(case.function, backend=compiler, fullgraph=True, dynamic=True)
    for height, width in [(11, 13), (14, 19), (16, 16)]:
        arguments = case.arguments(DEVICE, batch=7, height=height, width=width)
        output = compiled(**arguments)
        names = floats(arguments)
        gradients = torch.autograd.grad(
            output, [arguments[n] for n in names], incoming_gradient(output)
        )
        actual = {"output": output, **dict(zip(names, gradients, strict=True))}
        assert_same(actual, run(case.function, arguments))
    assert compiler.frame_count == 1


@every_case
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    arguments = case.arguments(DEVICE)
    tensors = {name: arguments[name].detach() for name in floats(arguments)}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return case.function(**{**arguments, **tensors})

    program = torch.export.export(Model(), (tensors,), strict=strict)
    assert "unihead_ops" in program.graph_module.code
    torch.testing.assert_close(program.module()(tensors), case.function(**arguments))


@every_case
def test_meta_tensors(case):
    expected = run(case.function, case.arguments())
    for name, result in run(case.function, case.arguments("meta")).items():
        assert (result.shape, result.dtype) == (expected[name].shape, expected[name].dtype)
