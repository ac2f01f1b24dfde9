"""For the GPU check: saves each test's outcome, and outlives a fault on the card."""

import os
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from traceback import walk_tb
from typing import Any

import pytest
import torch

from benchmarks.harness import store

_LONGEST_MESSAGE = 400
# These modules report some mismatches by other exceptions than AssertionError.
_COMPARING_MODULES = ("torch.testing", "torch.autograd.gradcheck")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="the results file")
    parser.addoption("--stage", help="the name under which the outcomes are saved")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # Workers report to one process, which writes.
        recorder = Recorder(config.option.results, config.option.stage)
        recorder.save()
        config.pluginmanager.register(recorder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.excinfo:
        report.is_mismatch = _is_mismatch(call.excinfo.value)
        report.message = call.excinfo.exconly()
    return report


def _is_mismatch(error: BaseException) -> bool:
    if members := getattr(error, "exceptions", None):  # Hypothesis raises groups.
        return all(map(_is_mismatch, members))
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return isinstance(error, AssertionError) or "".join(modules[-1:]).startswith(_COMPARING_MODULES)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown() -> None:
    """After an illegal address every later call fails too, so xdist must replace this process."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@dataclass(eq=False)
class Recorder:
    path: Path
    stage: str
    passed: int = 0
    mismatches: dict[str, str] = field(default_factory=dict)  # Tests whose comparison failed.
    errors: dict[str, str] = field(default_factory=dict)  # Those that failed in any other way.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            failures = self.mismatches if getattr(report, "is_mismatch", False) else self.errors
            message = getattr(report, "message", report.longreprtext)
            failures.setdefault(report.nodeid, message[:_LONGEST_MESSAGE])
        elif report.passed and report.when == "call":
            self.passed += 1
        else:
            return
        self.save()

    def save(self) -> None:
        outcomes = {"passed": self.passed, "mismatches": self.mismatches, "errors": self.errors}
        store.update(self.path, "tests", self.stage, outcomes)
