"""Runs the real CUDA kernels on the host, through the real launch code. See scheduler.h."""

import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from unihead_ops._backends import Backend

SOURCE = Path(__file__).parent
ROOT = SOURCE.parents[1]
BUILD = ROOT / "build" / "emulator" / sys.implementation.cache_tag
_SANITIZE = "UNIHEAD_EMULATOR_SANITIZE"


@dataclass(frozen=True)
class EmulatedBackend(Backend):
    """A card of some compute capability, whose threads run forwards or in reverse."""

    name: str = "emulated"
    is_gpu: bool = True
    capability: int = 90
    multiprocessors: int = 132
    reverse: bool = False

    @property
    def library(self):
        return load()

    def launch(self, kernel, **fields):
        settings = self.library.signatures["configure_emulator"]
        self.library.configure_emulator(1, 0, 0, {name: getattr(self, name) for name in settings})
        super().launch(kernel, **fields)


@functools.cache
def load():
    """The emulator's module, rebuilt first if a source has changed."""
    # A sanitized child uses what its parent built, since compilers must not inherit the preload.
    sanitized = _SANITIZE in os.environ
    return import_kernels(_module_path(BUILD, "sanitized") if sanitized else build("plain"))


@functools.cache
def import_kernels(path):
    specification = importlib.util.spec_from_file_location(
        f"{Path(path).parent.name}.kernels", path
    )
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def build(target, source=SOURCE, folder=BUILD, settings=None):
    """Builds one module of a CMake project, by default the emulator's, and returns its path."""
    import pybind11

    python = {"Python_EXECUTABLE": sys.executable, "pybind11_DIR": pybind11.get_cmake_dir()}
    definitions = [f"-D{name}={value}" for name, value in (python | (settings or {})).items()]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / "build.ninja").exists():
            _run_cmake("-GNinja", "-S", source, "-B", folder, *definitions)
        _run_cmake("--build", folder, "--target", target, "--parallel", str(os.cpu_count()))
    return _module_path(folder, target)


def run_sanitized(*arguments):
    """Runs Python in a child process, with AddressSanitizer on the kernels and on all tensors."""
    build("sanitized")
    compiler = os.environ.get("CXX", "c++")
    # The sanitizer must find the C++ runtime at start-up, or it cannot pass exceptions on.
    preload = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        _SANITIZE: "1",
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def _module_path(folder, target):
    return folder / target / f"kernels{sysconfig.get_config_var('EXT_SUFFIX')}"


def _run_cmake(*arguments):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path}
    result = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"the emulator does not build:\n{result.stdout}{result.stderr}")
