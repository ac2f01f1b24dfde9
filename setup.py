"""Builds the kernels with CMake. The build needs no PyTorch, and its result suits any version."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
# "auto" uses a toolkit if there is one, "wheels" has pip fetch NVIDIA's, and "0" builds no CUDA.
CUDA = os.environ.get("UNIHEAD_CUDA", "auto")
CUDA_WHEELS = "cuda-toolkit[nvcc,cccl]==13.0.*"
if CUDA not in ("auto", "wheels", "0"):
    sys.exit(f"UNIHEAD_CUDA is {CUDA!r}; expected auto, wheels or 0")


def cuda_architectures() -> str:
    """Translates TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX", into CMake's spelling."""
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    architectures = []
    for entry in entries.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected entries like 8.0 or 9.0+PTX")
        major, minor, with_ptx = match.groups()
        architectures.append(major + minor + ("" if with_ptx else "-real"))
    return ";".join(architectures)


def cuda_environment() -> dict[str, str]:
    """The variables with which CMake finds nvcc."""
    if CUDA != "wheels":
        home = os.environ.get("CUDA_HOME")
        folders = [*([f"{home}/bin"] if home else []), os.environ["PATH"], "/usr/local/cuda/bin"]
        return {"PATH": os.pathsep.join(folders)}
    for folder in sys.path:
        if (nvcc := Path(folder, "nvidia/cu13/bin/nvcc")).exists():
            # The wheels keep their libraries in lib, and nvcc looks in lib64.
            libraries = [str(nvcc.parents[1] / "lib"), *filter(None, [os.getenv("LIBRARY_PATH")])]
            return {"CUDACXX": str(nvcc), "LIBRARY_PATH": os.pathsep.join(libraries)}
    sys.exit(f"UNIHEAD_CUDA=wheels without build isolation needs `pip install '{CUDA_WHEELS}'`")


class CMakeBuild(build_ext):
    """Runs CMake once, for all the modules that this machine's compilers can build."""

    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = ROOT if in_place else Path(self.build_lib).resolve()
        build = ROOT / "build" / ("in-place" if in_place else "wheel")
        build /= sys.implementation.cache_tag
        output = package / "unihead_ops" / "_kernels"
        if not in_place:  # A module left by an earlier build must not get into the wheel.
            for target in filter(Path.is_dir, output.glob("*")):
                shutil.rmtree(target)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "UNIHEAD_ARCHITECTURES": cuda_architectures(),
            "UNIHEAD_CUDA": CUDA != "0",
            "UNIHEAD_OUTPUT": output,
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # pip deletes its build tools after each install, and CMake's cache would point at them.
        fresh = [] if self.inplace and not self.editable_mode else ["--fresh"]
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        for command in (
            ["cmake", *fresh, "-GNinja", "-S", str(ROOT), "-B", str(build), *definitions],
            ["cmake", "--build", str(build), "--parallel", jobs],
        ):
            subprocess.run(command, check=True, env={**os.environ, **cuda_environment()})


setup(
    packages=[
        *find_packages(include=["unihead_ops*"]),
        "unihead_models",
        *(f"unihead_models.{name}" for name in find_packages("models")),
    ],
    package_dir={"unihead_ops": "unihead_ops", "unihead_models": "models"},
    package_data={"": ["py.typed"]},
    setup_requires=[CUDA_WHEELS] if CUDA == "wheels" else [],
    ext_modules=[Extension("unihead_ops._kernels.baseline.kernels", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
