import logging
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from tests.ops.cases.deform_conv import CASE
from tests.ops.recorder import record_operators
from unihead_ops import use_backend
from unihead_ops._backends import backend_for, libraries, selection


def runs_a_kernel():
    with record_operators() as calls:
        CASE.function(**CASE.arguments())
    return bool(calls)


def test_use_backend_nests_and_restores():
    with pytest.raises(ZeroDivisionError), use_backend("eager"):  # noqa: PT012
        assert not runs_a_kernel()
        with use_backend("fused"):
            assert runs_a_kernel()
        assert not runs_a_kernel()
        raise ZeroDivisionError
    assert runs_a_kernel()


def test_blocks_that_overlap_on_two_threads_leave_nothing_behind():
    entered, may_leave = threading.Event(), threading.Event()

    def overlap():
        with use_backend("eager"):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=overlap)
    with use_backend("eager"):
        thread.start()
        entered.wait()
    may_leave.set()
    thread.join()
    assert runs_a_kernel()


def test_the_reason_for_running_eager_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "unihead_ops"), use_backend("eager"):
        CASE.function(**CASE.arguments())
    assert caplog.messages == [
        "deform_conv2d runs eager, because use_backend or UNIHEAD_BACKEND asks for that."
    ]


def test_the_environment_can_ask_for_eager():
    code = "from tests.core.test_selection import *; assert not runs_a_kernel()"
    environment = {**os.environ, "UNIHEAD_BACKEND": "eager"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


def test_an_unknown_backend_is_named():
    with (
        pytest.raises(ValueError, match="'cuda'; expected 'eager' or 'fused'"),
        use_backend("cuda"),
    ):
        pass


def test_a_compiled_function_follows_the_backend():
    graphs = []

    def remember(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(CASE.function, backend=remember, fullgraph=True)
    compiled(**CASE.arguments())
    with use_backend("eager"):
        compiled(**CASE.arguments())
    assert ["unihead_ops" in code for code in graphs] == [True, False]


@pytest.fixture
def unbuilt(monkeypatch):
    def fail(target):
        raise ModuleNotFoundError(target)

    monkeypatch.setattr(libraries, "_import_kernels", fail)
    monkeypatch.setattr(selection, "_reported", set())
    libraries.why_unavailable.cache_clear()
    yield
    libraries.why_unavailable.cache_clear()


def test_missing_kernels_give_one_warning_and_the_eager_form(unbuilt):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not runs_a_kernel()
        assert not runs_a_kernel()
    assert len(caught) == 1
    assert "pip install" in str(caught[0].message)


@pytest.mark.parametrize("note", [None, "the driver was too old"])
def test_a_build_without_cuda_names_the_cause_and_the_cure(unbuilt, monkeypatch, tmp_path, note):
    monkeypatch.setattr(libraries._kernels, "__path__", [str(tmp_path)])
    monkeypatch.setattr(libraries, "built_library", lambda target: None)
    if note:
        (tmp_path / "why_no_cuda.txt").write_text(note)
    assert (note or "nvcc") in libraries.why_unavailable(torch.device("cuda", 0), "cuda")


def test_a_kernel_that_fails_raises():
    half = torch.zeros(1, 1, 1, 1, 1).half()
    fields = {"statistics": half, "weights": half, "temperature": half.flatten(), "norm_floor": 0.0}
    with pytest.raises(ValueError, match="float32 or float64"):
        backend_for(half).launch("channel_softmax", **fields)


def test_importing_loads_no_kernels_and_no_optional_library():
    code = """
import sys, torch, unihead_ops
optional = ("unihead_ops._kernels.", "torchvision", "transformers", "mmcv", "onnx", "torch._dynamo")
assert not [name for name in sys.modules if name.startswith(optional)]
assert not torch.cuda.is_initialized()
assert unihead_ops._backends.backend_for(torch.ones(1)).name == "baseline"
"""
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
