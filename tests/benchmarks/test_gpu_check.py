import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check


@pytest.mark.parametrize(
    ("code", "outcome"),
    [("pass", "passed"), ("raise SystemExit(3)", "failed"), ("while True: pass", "timed out")],
)
def test_a_stage_reports_how_it_ended(code, outcome):
    seconds = 0.2 if outcome == "timed out" else 60
    assert gpu_check.run([sys.executable, "-c", code], seconds) == outcome


@pytest.mark.slow
@pytest.mark.parametrize("stage", [n for n, c in gpu_check.stages(Path()).items() if "pytest" in c])
def test_each_stage_selects_tests(stage):
    command = gpu_check.stages(Path())[stage]
    arguments = command[command.index("pytest") :]
    subprocess.run([sys.executable, "-m", *arguments, "--collect-only"], check=True)
