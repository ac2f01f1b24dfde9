"""Cross-compiles the kernels with Zig, and runs the operators' tests under QEMU and Wine.

Each platform's Python comes from conda-forge, and its PyTorch from PyPI. They stay in
build/platforms. The tests need `micromamba`, `uv` and the ziglang wheel, and Debian's
qemu-user, libc6-arm64-cross and wine64.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pybind11
import pytest

from build_backend import zig_compiler
from tests.installs.newcomer import ROOT

pytestmark = pytest.mark.slow

VERSION = "{}.{}".format(*sys.version_info)
PACKAGES = ["torch==2.11.*", "torchvision", "filelock", "hypothesis", "pytest"]
OPERATOR_TESTS = ["deform_conv", "deform_attn", "dual_axial_attention", "channel_attention"]
OPERATOR_TESTS += ["dcnv3", "tower_operators"]


@dataclass(frozen=True)
class Platform:
    conda: str
    system: str
    cmake_system: str
    machine: str

    @property
    def folder(self):
        return ROOT / "build" / "platforms" / self.conda

    @property
    def prefix(self):
        return self.folder / "python"


ARM = Platform("linux-aarch64", "linux", "Linux", "aarch64")
WINDOWS = Platform("win-64", "win32", "Windows", "AMD64")
MAC = Platform("osx-arm64", "darwin", "Darwin", "arm64")


def run(*command, **variables):
    environment = {**os.environ, **variables}
    subprocess.run(command, check=True, env=environment, stdin=subprocess.DEVNULL)


def build(platform):
    """Returns the modules. Any warning is an error."""
    prefix, tree = platform.prefix, platform.folder / "cmake"
    if not prefix.exists():
        where = "--prefix", prefix, "--platform", platform.conda
        run("micromamba", "create", "-qy", *where, "-c", "conda-forge", f"python={VERSION}")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
        "CMAKE_SYSTEM_NAME": platform.cmake_system,
        "CMAKE_SYSTEM_PROCESSOR": platform.machine,
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": next(prefix.glob("include/**/Python.h")).parent,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "UNIHEAD_OUTPUT": tree / "kernels",
    }
    if platform is WINDOWS:
        settings["Python_LIBRARY"] = prefix / f"libs/python{VERSION.replace('.', '')}.lib"
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    compiler = subprocess.list2cmdline(zig_compiler(platform.system, platform.machine))
    run("cmake", "-GNinja", "-S", ROOT, "-B", tree, *definitions, CXX=compiler)
    run("cmake", "--build", tree, "--parallel", os.getenv("MAX_JOBS") or str(os.cpu_count()))
    return list(tree.glob("kernels/*/kernels.*"))


def run_operator_tests(platform, wheels, python, backend, **variables):
    # Under any other name, Hypothesis would search all of PyTorch for constants.
    packages, source = platform.folder / "site-packages", platform.folder / "source"
    if not packages.exists():
        target = "--target", packages, "--python-platform", wheels, "--python-version", VERSION
        run("uv", "pip", "install", "--quiet", *target, *PACKAGES)
    shutil.rmtree(source, ignore_errors=True)
    for name in ("unihead_ops", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("kernels.*.so"))
    shutil.copy(ROOT / "pyproject.toml", source)
    for module in build(platform):  # CMake has named each after this machine's Python.
        target = source / "unihead_ops" / "_kernels" / module.parent.name / "kernels"
        target.parent.mkdir(exist_ok=True)
        shutil.copy(module, target.with_suffix(module.suffix))

    files = [f"tests/ops/test_{name}.py" for name in OPERATOR_TESTS]
    arguments = "-m", "pytest", "-q", "-k", backend, "-W", "error:unihead_ops is using", *files
    environment = {**os.environ, **variables, "PYTHONPATH": "../site-packages"}
    # Under Wine, Python starts only if its streams are pipes.
    result = subprocess.run(
        [*python, *arguments], cwd=source, env=environment, input=b"", capture_output=True
    )
    print((result.stdout + result.stderr).decode(errors="replace"))
    assert result.returncode == 0


def test_apple_silicon_compiles_and_links():
    (module,) = build(MAC)
    assert module.read_bytes().startswith(bytes.fromhex("cffaedfe 0c000001"))  # Mach-O, arm64.


def test_windows_under_wine():
    settings = {
        "WINEPREFIX": str(WINDOWS.folder / "wine"),
        "WINEDEBUG": "-all",
        # Wine 8 lacks functions that NumPy and Intel's OpenMP call.
        "WINEDLLOVERRIDES": "ucrtbase=n,b",
        "KMP_AFFINITY": "disabled",
    }
    WINDOWS.folder.mkdir(parents=True, exist_ok=True)
    run("wine", "winecfg", "-v", "win10", **settings)
    python = "wine", WINDOWS.prefix / "python.exe"
    run_operator_tests(WINDOWS, "windows", python, "avx512 or avx2 or baseline", **settings)


def test_aarch64_under_qemu():
    qemu = "qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"
    python = *qemu, ARM.prefix / "bin" / "python"
    run_operator_tests(ARM, "aarch64-manylinux_2_28", python, "baseline")
