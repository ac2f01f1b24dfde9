"""Which compilers a build fetches, on machines made of stand-ins for nvcc and the driver."""

import shutil
import subprocess
import sys

import pytest

from build_backend import NVCC_WHEELS, ZIG_WHEEL
from tests.installs.newcomer import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)

ASK = """
import build_backend
build_backend.USUAL_NVCC = ""
print(build_backend.missing_compilers())
try:
    print(build_backend.cuda_environment())
except build_backend.NoCudaError as reason:
    print(reason)
"""
WORKS, TOO_OLD = "exit 0", "exit 1"


@pytest.mark.parametrize(
    ("compiler", "nvcc", "driver", "setting", "fetched", "outcome"),
    [
        (WORKS, "12.4", 0, "auto", [], "CUDACXX"),
        (WORKS, "12.4", 13010, "auto", [], "CUDACXX"),
        (WORKS, None, 13010, "auto", [NVCC_WHEELS], ""),
        (WORKS, "11.8", 13000, "auto", [NVCC_WHEELS], ""),
        (WORKS, None, 12080, "auto", [], "the driver was for CUDA 12.8"),
        (WORKS, None, 0, "auto", [], "no NVIDIA driver"),
        (WORKS, None, 0, "1", [NVCC_WHEELS], ""),
        (WORKS, "12.4", 0, "1", [], "CUDACXX"),
        (WORKS, "12.4", 0, "wheels", [NVCC_WHEELS], ""),
        (WORKS, None, 13010, "0", [], "UNIHEAD_CUDA was 0"),
        (None, None, 13010, "auto", [ZIG_WHEEL], "Install g++"),
        (TOO_OLD, "12.4", 13010, "auto", [ZIG_WHEEL], "Install g++"),
    ],
)
def test_what_is_fetched(tmp_path, compiler, nvcc, driver, setting, fetched, outcome):
    for name, script in {"c++": compiler, "nvcc": nvcc and f"echo release {nvcc},"}.items():
        if script:
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
    source = f"int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}"
    link = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(link, input=source, text=True, check=True)

    variables = {"PATH": tmp_path, "LD_LIBRARY_PATH": tmp_path, "UNIHEAD_CUDA": setting}
    answer = subprocess.check_output(
        [sys.executable, "-c", ASK], cwd=ROOT, env=variables, text=True
    ).splitlines()
    assert answer[0] == repr(fetched)
    assert outcome in answer[1]
