"""Builds the kernels with CMake. The build needs no PyTorch, and its result suits any version."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"


def cuda_architectures() -> str:
    """Translates TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX", into CMake's spelling."""
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    architectures = []
    for entry in entries.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected entries like 8.0 or 9.0+PTX")
        major, minor, with_ptx = match.groups()
        architectures.append(major + minor + ("" if with_ptx else "-real"))
    return ";".join(architectures)


class CMakeBuild(build_ext):
    """Runs CMake once, for all the modules that this machine's compilers can build."""

    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = ROOT if in_place else Path(self.build_lib).resolve()
        build = ROOT / "build" / ("in-place" if in_place else "wheel")
        build /= sys.implementation.cache_tag
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "UNIHEAD_ARCHITECTURES": cuda_architectures(),
            "UNIHEAD_CUDA": os.environ.get("UNIHEAD_CUDA", "1"),
            "UNIHEAD_OUTPUT": package / "unihead_ops" / "_kernels",
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # pip deletes its build tools after each install, and CMake's cache would point at them.
        fresh = [] if self.inplace and not self.editable_mode else ["--fresh"]
        subprocess.run(
            ["cmake", *fresh, "-GNinja", "-S", ROOT, "-B", build, *definitions], check=True
        )
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        subprocess.run(["cmake", "--build", build, "--parallel", jobs], check=True)


setup(
    packages=[
        *find_packages(include=["unihead_ops*"]),
        "unihead_models",
        *(f"unihead_models.{name}" for name in find_packages("models")),
    ],
    package_dir={"unihead_ops": "unihead_ops", "unihead_models": "models"},
    package_data={"": ["py.typed"]},
    ext_modules=[Extension("unihead_ops._kernels.baseline.kernels", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
