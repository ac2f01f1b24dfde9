"""setuptools' build backend, which also has pip fetch the compilers that this machine lacks."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

ZIG_WHEEL = "ziglang==0.17.*"
NVCC_WHEELS = "cuda-toolkit[nvcc,cccl]==13.0.*"
NVCC_WHEELS_DRIVER = (13, 0)  # NVIDIA's wheels for CUDA 12 have no nvcc.
OLDEST_NVCC = (12, 1)
USUAL_NVCC = "/usr/local/cuda/bin/nvcc"

CUDA = os.environ.get("UNIHEAD_CUDA", "auto")
if CUDA not in ("auto", "1", "wheels", "0"):
    sys.exit(f"UNIHEAD_CUDA is {CUDA!r}; expected auto, 1, wheels or 0")
IS_CUDA_REQUIRED = CUDA in ("1", "wheels")

# What the kernels need that older compilers, and Microsoft's, lack.
_PROBE = """
#include <bit>
typedef float Pair __attribute__((vector_size(8)));
int main() {
  struct { float low, high; } halves{};
  const auto [low, high] = halves;
  return [&] { return std::bit_cast<long long>(Pair{low, high}) != 0; }();
}
"""


class NoCudaError(Exception):
    """Says why the CUDA kernels are not built, and what to do. The first GPU call repeats it."""


def get_requires_for_build_wheel(config_settings: dict | None = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + missing_compilers()


def get_requires_for_build_editable(config_settings: dict | None = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + missing_compilers()


def missing_compilers() -> list[str]:
    if system_compiler() is None:
        return [ZIG_WHEEL]
    try:
        return [] if _toolkit_nvcc() else [NVCC_WHEELS]
    except NoCudaError:
        return []


@functools.cache
def system_compiler() -> list[str] | None:
    """The command in CXX, or else the first compiler on PATH that can build the kernels."""
    if chosen := os.environ.get("CXX"):
        return [chosen] if shutil.which(chosen) else shlex.split(chosen)
    if sys.platform == "win32":  # MinGW's GCC misaligns AVX values, and needs its own DLLs.
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(_PROBE, encoding="ascii")
        for path in filter(None, map(shutil.which, ("c++", "g++", "clang++"))):
            command = [path, "-std=c++20", "probe.cpp"]
            if subprocess.run(command, cwd=folder, capture_output=True).returncode == 0:
                return [path]
    return None


def zig_compiler(system: str = sys.platform, machine: str = platform.machine()) -> list[str]:
    """The Clang in Zig's wheel. Left alone, it adds debug data and compiles for this processor."""
    wheel = importlib.util.find_spec("ziglang")
    if wheel is None or wheel.origin is None:
        sys.exit(f"There is no C++20 compiler. Install one, or run `pip install '{ZIG_WHEEL}'`")
    processor = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine.lower(), machine)
    # The oldest systems that PyTorch's own wheels run on.
    target = {"linux": "linux-gnu.2.28", "darwin": "macos.11.0", "win32": "windows-gnu"}[system]
    zig = Path(wheel.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    # For Windows, Zig passes Clang an argument that it has no use for.
    quiet = ["-Qunused-arguments"] if system == "win32" else []
    return [zig.as_posix(), "c++", "-g0", *quiet, "-target", f"{processor}-{target}"]


def cuda_environment() -> dict[str, str]:
    """The variables with which CMake finds and runs nvcc."""
    if nvcc := _toolkit_nvcc():
        return {"CUDACXX": nvcc}
    for folder in sys.path:
        if (fetched := Path(folder, "nvidia/cu13/bin/nvcc")).exists():
            # The wheels keep their libraries in lib, and nvcc looks in lib64.
            libraries = [str(fetched.parents[1] / "lib"), os.environ.get("LIBRARY_PATH")]
            return {
                "CUDACXX": str(fetched),
                "LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            }
    raise NoCudaError(
        f"a build without isolation fetches no nvcc. Run `pip install '{NVCC_WHEELS}'`, and "
        "install again"
    )


def _toolkit_nvcc() -> str | None:
    """This machine's own nvcc, or None if the wheels' should serve. Raises if neither can."""
    if CUDA == "0":
        raise NoCudaError("UNIHEAD_CUDA was 0. Install again without it")
    if sys.platform != "linux":
        raise NoCudaError("they build only on Linux. On Windows, install inside WSL")
    if system_compiler() is None:
        raise NoCudaError("nvcc needs GCC 11 or newer. Install g++, and install again")
    if CUDA == "wheels":
        return None
    home = os.environ.get("CUDA_HOME")
    places = os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", USUAL_NVCC
    for nvcc in filter(None, map(shutil.which, filter(None, places))):
        if _release_of(nvcc) >= OLDEST_NVCC:
            return nvcc
    if IS_CUDA_REQUIRED:
        return None
    driver = _driver_release()
    if driver is None:
        raise NoCudaError(
            "the build found no NVIDIA driver, and no nvcc 12.1 or newer. Install again on this "
            "machine, or anywhere with UNIHEAD_CUDA=1"
        )
    if driver < NVCC_WHEELS_DRIVER:
        raise NoCudaError(
            "the driver was for CUDA {}.{}, and pip has nvcc only for CUDA 13. Update the driver "
            "or install a CUDA toolkit, 12.1 or newer, and install again".format(*driver)
        )
    return None


def _release_of(nvcc: str) -> tuple[int, int]:
    banner = subprocess.run([nvcc, "--version"], capture_output=True).stdout
    match = re.search(rb"release (\d+)\.(\d+)", banner)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def _driver_release() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. Asking does not start the card."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


if __name__ == "__main__":  # For a build without isolation, such as the Makefile's.
    print(*missing_compilers(), sep="\n")
