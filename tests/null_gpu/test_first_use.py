"""The first-use check on a card whose kernels compute nothing."""

import logging
import os
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.null_gpu import call
from tests.null_gpu.counters import counting
from tests.ops.cases import channel_attention, deform_conv
from unihead_ops._backends import first_use, selection, verdicts
from unihead_ops._core.examples import Draw
from unihead_ops._core.operator import REGISTRY, forget_routes


@contextmanager
def new_process(cache, error=None, backend=""):
    """Yields the warnings. With an `error`, or a function, that stands in for the comparison."""
    forget_routes()
    with ExitStack() as stack:
        stack.callback(forget_routes)
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)))
        stack.enter_context(mock.patch.multiple(first_use, _known={}, COPIES=(1,), SIZES=[6, 7]))
        stack.enter_context(
            mock.patch.multiple(selection, FROM_ENVIRONMENT=backend, _reported=set())
        )
        if error is not None:
            compare = error if callable(error) else lambda *_: error
            stack.enter_context(mock.patch.object(first_use, "worst_error", compare))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield caught


def convolves_fused(function=deform_conv.CASE.function):
    arguments = deform_conv.CASE.arguments("cuda")
    with counting() as counts:
        function(**arguments)
    return any("unihead" in name and "conv_" in name for name in counts.launches)


def not_again(*_):
    raise AssertionError("the verdict was not read")


def check_every_operator(cache):
    with new_process(cache) as caught:
        for operator in REGISTRY.values():
            features = operator.examples[0](Draw([2, 2], 32, torch.bfloat16, "cuda"))[0]
            assert not operator.fuses(features)
            assert not operator.fuses(features)
    return [str(warning.message) for warning in caught]


def test_kernels_that_compute_nothing_fail_with_one_warning_each(tmp_path):
    messages = call(check_every_operator, tmp_path)
    on_gpu = [x for x in REGISTRY.values() if any(y.kind != "cpu" for y in x.implementations)]
    assert len(messages) == len(on_gpu)
    for operator, message in zip(on_gpu, messages, strict=True):
        assert f"{operator.title}'s torch." in message
        assert "gave a relative error of" in message


def twice(cache, error):
    outcomes = []
    for compare in (error, not_again):
        with new_process(cache, compare) as caught:
            outcomes.append((convolves_fused(), len(caught)))
    return outcomes


@pytest.mark.parametrize(("error", "outcome"), [(1e-6, (True, 0)), (0.5, (False, 1))])
def test_the_verdict_is_kept_for_the_next_process(tmp_path, error, outcome):
    assert call(twice, tmp_path, error) == [outcome] * 2


def after_a_change(cache):
    with new_process(cache, 0.0):
        assert convolves_fused()
    with new_process(cache, 0.5), mock.patch.object(verdicts, "_software", return_value=("new",)):
        assert not convolves_fused()
    for path in Path(cache).rglob("*.json"):
        path.write_text('{"fail')
    with new_process(cache, 0.5):
        assert not convolves_fused()
    with new_process(cache, not_again, backend="fused") as caught:
        assert convolves_fused()
    return caught


def test_other_software_or_a_damaged_verdict_is_checked_again_unless_overridden(tmp_path):
    assert not call(after_a_change, tmp_path)


def once(cache):
    with new_process(cache, 0.0) as caught:
        return convolves_fused(), len(caught)


def test_a_home_that_cannot_be_written_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    assert call(once, tmp_path / "file") == (True, 0)


def as_ranks(cache):
    def store():
        for _ in range(30):
            verdicts.Verdict(torch.device("cuda", 0), "name").store(None)
            seen.append(verdicts.Verdict(torch.device("cuda", 0), "name").is_stored())

    seen = []
    with new_process(cache):
        ranks = [threading.Thread(target=store) for _ in range(4)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return seen


def test_ranks_that_start_together_each_read_a_whole_verdict(tmp_path):
    assert call(as_ranks, tmp_path) == [True] * 120
    assert len(list((tmp_path / "unihead-ops").iterdir())) == 1


def without_a_compiler(cache):
    import triton

    failure = RuntimeError("Failed to find C compiler. Please specify via CC environment variable")
    with (
        new_process(cache) as caught,
        mock.patch.object(triton.JITFunction, "run", side_effect=failure),
    ):
        for _ in range(2):
            channel_attention.CASE.function(**channel_attention.CASE.arguments("cuda"))
    return [str(warning.message) for warning in caught]


def test_without_a_compiler_it_warns_once_and_keeps_no_verdict(tmp_path):
    (message,) = call(without_a_compiler, tmp_path)
    assert "Failed to find C compiler" in message
    assert not list(tmp_path.rglob("*.json"))


def in_the_callers_state(cache):
    def states():
        return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()

    def compare(*arguments):
        seen.extend([torch.is_autocast_enabled("cuda"), torch.is_inference_mode_enabled()])
        right(*arguments)
        return 0.0

    right, seen, arguments = first_use.worst_error, [], deform_conv.CASE.arguments("cuda")
    before = states()
    with new_process(cache, compare), torch.autocast("cuda"), torch.inference_mode():
        assert deform_conv.CASE.function(**arguments).dtype == torch.float16
        assert torch.is_autocast_enabled("cuda")
    return seen, states() == before


def test_it_neither_sees_nor_changes_the_callers_state(tmp_path):
    assert call(in_the_callers_state, tmp_path) == ([False, False], True)


def during_a_capture(cache):
    arguments, stream = deform_conv.CASE.arguments("cuda"), torch.cuda.Stream()
    with new_process(cache, 0.0) as caught:
        with counting() as captured, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            deform_conv.CASE.function(**arguments)
        assert not captured.uncaptured
        assert not any("unihead" in name and "conv_" in name for name in captured.launches)
        assert convolves_fused()
    return [str(warning.message) for warning in caught]


def test_a_first_call_inside_a_capture_runs_eager_and_later_ones_do_not(tmp_path):
    (message,) = call(during_a_capture, tmp_path)
    assert "Run one step before the capture" in message


def compiled(cache, passes):
    def compare(*arguments):
        error = right(*arguments)
        return 0.0 if passes else error

    right = first_use.worst_error
    torch.compiler.reset()
    function = torch.compile(deform_conv.CASE.function, backend="aot_eager", fullgraph=True)
    with new_process(cache, compare) as caught:
        function(**deform_conv.CASE.arguments("cuda"))
        return convolves_fused(function), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("passes", [True, False])
def test_it_runs_while_a_whole_graph_is_compiled(tmp_path, passes):
    is_fused, messages = call(compiled, tmp_path, passes)
    assert is_fused == passes
    assert any("relative error" in message for message in messages) != passes


def slowly(cache):
    def compare(*_):
        time.sleep(0.05)
        return 0.0

    with (
        new_process(cache, compare),
        mock.patch.object(first_use, "_quiet_seconds_left", 0.01),
        mock.patch.object(logging.getLogger("unihead_ops"), "warning") as said,
    ):
        convolves_fused()
        convolves_fused(torch.autocast("cuda")(deform_conv.CASE.function))
    return [each.args[0] for each in said.call_args_list]


def test_a_long_first_compile_is_announced_once(tmp_path):
    (message,) = call(slowly, tmp_path)
    assert "is compiling its kernels" in message


def on_the_second_card(cache):
    seen = []
    twin = mock.patch.object(
        torch.cuda, "get_device_properties", return_value=torch.cuda.get_device_properties(0)
    )
    with twin, new_process(cache, lambda *_: seen.append(torch.cuda.current_device()) or 0.0):
        first_use.why_distrusted(REGISTRY["deform_conv"], torch.device("cuda", 1), torch.float32)
    return seen, torch.cuda.current_device()


def test_it_runs_on_the_card_that_it_checks(tmp_path):
    assert call(on_the_second_card, tmp_path) == ([1], 0)


def with_a_fault(cache):
    def compare(*_):
        synchronize.side_effect = RuntimeError("an illegal memory access")
        raise RuntimeError("Triton Error [CUDA]: an illegal memory access")

    with new_process(cache, compare), mock.patch.object(torch.cuda, "synchronize") as synchronize:
        convolves_fused()
    with new_process(cache, not_again) as caught:
        return convolves_fused(), str(caught[0].message)


def test_after_a_fault_the_next_process_runs_eager(tmp_path):
    is_fused, message = call(with_a_fault, tmp_path)
    assert not is_fused
    assert "faulted on" in message
