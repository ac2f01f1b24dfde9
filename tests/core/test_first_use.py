"""The first-use check's comparison, on kernels that compute. tests/null_gpu has the rest."""

import pytest
import torch

from unihead_ops._backends import first_use
from unihead_ops._core.examples import tolerance
from unihead_ops._core.operator import REGISTRY
from unihead_ops._core.routes import Route

CPU = torch.device("cpu")
WITH_CPU_KERNELS = [name for name, x in REGISTRY.items() if x.implementation_for(torch.empty(0))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", REGISTRY)
def test_right_kernels_pass_with_room_to_spare(monkeypatch, name, dtype):
    operator = REGISTRY[name]
    monkeypatch.setattr(first_use, "COPIES", (2,) if name != "depthwise" else (1, 2))
    if name not in WITH_CPU_KERNELS:
        monkeypatch.setattr(operator, "implementation_of", lambda call: operator.implementations[0])
        monkeypatch.setattr(Route, "run", lambda _, call, tensors: operator.reference(call))
    if name == "attention_matrices":
        dtype = torch.float32  # The only type that it is given.
    assert first_use.worst_error(operator, CPU, dtype) < tolerance(dtype) / 2


@pytest.mark.parametrize("which", ["compute", "run_backward"])
@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_a_fault_in_one_copy_of_one_repeat_fails(monkeypatch, which, fault):
    operator, runs = REGISTRY["linear"], []
    right = getattr(operator, which)

    def racy(*arguments):
        runs.append(results := right(*arguments))
        if len(runs) == len(first_use.COPIES) - 1:
            (results if which == "compute" else results[0])[-3, :16] = fault
        return results

    monkeypatch.setattr(operator, which, racy)
    assert not first_use.worst_error(operator, CPU, torch.float32) <= tolerance(torch.float32)


def test_wrong_running_values_fail(monkeypatch):
    operator = REGISTRY["depthwise"]
    right = operator.compute
    monkeypatch.setattr(first_use, "COPIES", (1,))
    monkeypatch.setattr(
        operator, "compute", lambda *given: (*right(*given)[:2], given[1].running + 0)
    )
    assert first_use.worst_error(operator, CPU, torch.float32) > tolerance(torch.float32)
