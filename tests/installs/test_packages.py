"""Installs a wheel, an sdist and a git URL, each in a fresh environment away from the source."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.installs.newcomer import Newcomer

pytestmark = pytest.mark.slow

TOOLS = Path(sysconfig.get_path("scripts"))
LIST_OPENMP = """
import re, torch, unihead_ops
torch.set_num_threads(2)
x = torch.ones(2, 8, 40, 40)
unihead_ops.deform_conv2d(x, torch.ones(2, 18, 38, 38), torch.ones(8, 8, 3, 3))
print(*set(re.findall(r"/\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read())), sep="\\n")
"""


@pytest.fixture
def newcomer(tmp_path):
    newcomer = Newcomer(tmp_path, borrowed=["unihead-ops[models]"])
    newcomer.variables["CUDA_VISIBLE_DEVICES"] = ""
    newcomer.variables.setdefault("TORCH_CUDA_ARCH_LIST", "8.0")
    return newcomer


def python(newcomer, code):
    return newcomer.type(shlex.join(["python", "-c", code]), newcomer.elsewhere)


def why_no_cuda(newcomer):
    code = "from unihead_ops._backends.libraries import *\n"
    return python(newcomer, code + "print(why_unavailable(torch.device('cuda', 0), 'cuda'))")


def use(newcomer):
    """Runs the self-check and the shapes demo, and returns the names of the built kernels."""
    shutil.rmtree(newcomer.clone)
    newcomer.type("python -m unihead_ops --json > report.json", newcomer.elsewhere)
    report = json.loads((newcomer.elsewhere / "report.json").read_bytes())
    assert {row["backend"] for row in report["operators"]} == {report["instruction_set"]}

    (runtime,) = python(newcomer, LIST_OPENMP).splitlines()
    assert Path(runtime).parts[-3:-1] == ("torch", "lib")

    assert "eager" not in newcomer.type("unihead train --epochs 1", newcomer.elsewhere)
    assert list(newcomer.elsewhere.glob("runs/shapes/*.safetensors"))
    return report["built"]


def test_the_repaired_wheel(newcomer):
    """It is built with NVIDIA's wheels, as on a machine that has no toolkit."""
    command = f"make --assume-old=.venv/installed wheel VENV={TOOLS.parent}"
    newcomer.type(command, newcomer.clone, UNIHEAD_CUDA="wheels")
    (wheel,) = newcomer.clone.glob("dist/*.whl")
    assert "manylinux" in wheel.name
    shutil.copy(wheel, newcomer.elsewhere)
    newcomer.type(f"pip install '{wheel.name}[models]'", newcomer.elsewhere)
    assert {"baseline", "cuda"} <= set(use(newcomer))


def test_the_sdist_with_an_nvcc_that_fails(newcomer, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho release 13.0; echo nvcc fatal : out of order >&2; exit 1\n")
    nvcc.chmod(0o755)
    build = [sys.executable, "-m", "build", "--sdist", "--outdir", newcomer.elsewhere]
    subprocess.run(build, cwd=newcomer.clone, check=True)
    (sdist,) = newcomer.elsewhere.glob("*.tar.gz")
    newcomer.type(f"pip install '{sdist.name}[models]'", newcomer.elsewhere, CUDACXX=str(nvcc))
    assert "nvcc failed (out of order)" in why_no_cuda(newcomer)
    assert "cuda" not in use(newcomer)


def test_a_git_url_with_no_compiler(newcomer):
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm source"
    newcomer.type(f"git init -q && git add -A && {commit}", newcomer.clone)
    for program in ("git", "uname"):
        (newcomer.prefix / "bin" / program).symlink_to(shutil.which(program))
    newcomer.variables["PATH"] = str(newcomer.prefix / "bin")
    newcomer.variables.pop("CXX", None)
    url = f"git+file://localhost{newcomer.clone}"  # Older pips insist on a host.
    newcomer.type(f"pip install 'unihead-ops[models] @ {url}'", newcomer.elsewhere)
    assert "Install g++" in why_no_cuda(newcomer)
    assert "baseline" in use(newcomer)
