"""Builds the kernels with CMake. The build needs no PyTorch, and its result suits any version."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

import build_backend
from build_backend import NoCudaError

ROOT = Path(__file__).parent.resolve()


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


class CMakeBuild(build_ext):
    """Builds all the modules that this machine's compilers can."""

    def run(self) -> None:
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            sys.exit("This Python has no C headers. Install python3-dev or python3-devel")
        in_place = self.inplace or self.editable_mode
        package = ROOT if in_place else Path(self.build_lib).resolve()
        self.tree = ROOT / "build" / ("in-place" if in_place else "wheel")
        self.tree /= sys.implementation.cache_tag
        self.output = package / "unihead_ops" / "_kernels"
        if not in_place:  # A module left by an earlier build must not get into the wheel.
            for target in filter(Path.is_dir, self.output.glob("*")):
                shutil.rmtree(target)
        # pip deletes its build tools after each install, and CMake's cache would point at them.
        self.is_install = self.editable_mode or not self.inplace
        if self.is_install:
            (self.tree / "CMakeCache.txt").unlink(missing_ok=True)

        note = self.output / "why_no_cuda.txt"
        note.unlink(missing_ok=True)
        try:
            self.build_with_cuda()
        except NoCudaError as reason:
            if build_backend.IS_CUDA_REQUIRED:
                sys.exit(f"The CUDA kernels cannot be built: {reason}")
            self.cmake(with_cuda=False, variables={})
            note.write_text(str(reason), encoding="utf-8")

    def build_with_cuda(self) -> None:
        variables = build_backend.cuda_environment()
        try:
            self.cmake(with_cuda=True, variables=variables)
        except subprocess.CalledProcessError as failure:
            if not self.is_install:  # Whoever is changing a kernel wants the error itself.
                raise
            # CMake hides the words of an nvcc that can compile nothing at all, so ask it again.
            empty = [variables["CUDACXX"], "-std=c++20", "-x", "cu", "-E", os.devnull]
            again = subprocess.run(empty, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            output = failure.output + again.stderr.decode(errors="replace")
            errors = re.findall(r"(?:error|fatal)\s*:[ \t]*(.+)", output) or ["no message"]
            raise NoCudaError(
                f"nvcc failed ({errors[0].strip()}). `pip install -v` shows its output. CUDACXX "
                "chooses another nvcc, and CUDAHOSTCXX another host compiler"
            ) from failure

    def cmake(self, with_cuda: bool, variables: dict[str, str]) -> None:
        compiler = build_backend.system_compiler() or build_backend.zig_compiler()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": Path(sys.executable).as_posix(),
            "pybind11_DIR": Path(pybind11.get_cmake_dir()).as_posix(),
            "UNIHEAD_ARCHITECTURES": cuda_architectures(),
            "UNIHEAD_CUDA": with_cuda,
            "UNIHEAD_OUTPUT": self.output.as_posix(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        defaults = {
            "ZIG_GLOBAL_CACHE_DIR": str(self.tree / "zig"),  # The home folder may be read-only.
        }
        environment = {**defaults, **os.environ, **variables}
        environment["CXX"] = subprocess.list2cmdline(compiler)
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        run(["cmake", "-GNinja", "-S", str(ROOT), "-B", str(self.tree), *definitions], environment)
        run(["cmake", "--build", str(self.tree), "--parallel", jobs], environment)


def run(command: list[str], environment: dict[str, str]) -> None:
    """Shows the output as it comes, and keeps it for the error."""
    lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
            lines.append(line.decode(errors="replace"))
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command, "".join(lines))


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
