"""Builds the null GPU's library, and links our CUDA kernels so that it can serve them."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).parent / "library"
ROOT = SOURCE.parents[2]
BUILD = ROOT / "build" / "null-gpu" / f"{sys.implementation.cache_tag}-torch-{torch.__version__}"
LIBRARY, KERNELS = BUILD / "libcuda.so.1", BUILD / "kernels.so"
_IN_PLACE = ROOT / "build" / "in-place" / sys.implementation.cache_tag / "CMakeFiles"

_CUDA_SYMBOL = re.compile(r" ((?:__cuda|cuda[A-Z]|cublas|cudnn[A-Z]|cu[A-Z])\w*)")
# The real libraries answer these without a card.
_LEFT_ALONE = {
    *("cudnnGetVersion", "cudnnGetCudartVersion", "cudnnGetErrorString", "cudnnGetProperty"),
    *("cublasLtGetVersion", "cuGetProcAddress", "cudaGetErrorName"),
}
_MAKES_A_HANDLE = re.compile(r"(cublas|cudnn).*Create")
_LAUNCHES = re.compile(
    r"cublas\w*(emm|emv|dot|Dot|Matmul$)|cudnn(Convolution|BatchNorm|Spatial)|cudaGraphLaunch"
)


def why_unbuildable() -> str | None:
    if sys.platform != "linux" or not (torch.version.cuda or "").startswith("13."):
        return "the null GPU needs Linux, and a PyTorch for CUDA 13"
    if not _kernel_objects("cuda"):
        return "the null GPU needs a CUDA toolkit, and the kernels that `make build` compiles"
    return None


def build() -> None:
    """Brings LIBRARY and KERNELS up to date."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / ".lock"):
        _make(LIBRARY, [*sorted(SOURCE.iterdir()), Path(__file__)], _link_library)
        _make(KERNELS, _kernel_objects("cuda") + _kernel_objects("bindings"), _link_kernels)


def _make(target: Path, sources: list[Path], recipe: Callable[[list[Path]], None]) -> None:
    stamp = target.with_suffix(".sources")
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        target.unlink(missing_ok=True)  # A running process may have the old file mapped.
        recipe(sources)
        stamp.write_text(digest)


def _link_library(sources: list[Path]) -> None:
    stubs = BUILD / "stubs.cpp"
    stubs.write_text("\n".join(_stubs()))
    code = [stubs, *(source for source in sources if source.suffix == ".cpp")]
    _compile("-O1", f"-I{_toolkit()}/include", *code, f"-Wl,-soname,{LIBRARY.name}", "-o", LIBRARY)
    shutil.copy(LIBRARY, BUILD / "libcuda.so")  # Triton links its launcher with -lcuda.


def _link_kernels(objects: list[Path]) -> None:
    """The package's own module holds a static runtime, whose calls nothing can intercept."""
    _compile(*objects, LIBRARY, "-o", KERNELS)


def _stubs() -> Iterator[str]:
    """A function that just succeeds, for each call that the library does not define itself."""
    libraries = [*Path(torch.__file__).parent.glob("lib/*.so"), *_kernel_objects("cuda")]
    libraries += Path(torch.__file__).parents[1].glob("torchvision/_C*.so")
    names = set()
    for library in libraries:
        table = ["-D"] if library.suffix == ".so" else []
        listing = subprocess.check_output(["nm", "-u", *table, library], text=True)
        names.update(_CUDA_SYMBOL.findall(listing))
    names.update(re.findall(r"CUDAAPI (cu\w+)\(", (_toolkit() / "include/cuda.h").read_text()))
    for source in SOURCE.glob("*.cpp"):
        names.difference_update(re.findall(r"^EXPORTED [^(]*?(\w+)\(", source.read_text(), re.M))

    yield 'extern "C" { void null_gpu_count_launch(const char*); static char handle;'
    for name in sorted(names - _LEFT_ALONE):
        if _MAKES_A_HANDLE.match(name):
            yield f"int {name}(void** made) {{ *made = &handle; return 0; }}"
        elif _LAUNCHES.search(name):
            yield f'int {name}() {{ null_gpu_count_launch("{name}"); return 0; }}'
        else:
            yield f"int {name}() {{ return 0; }}"
    yield "}"


def _compile(*arguments: str | Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", "-fPIC", "-shared", *arguments], check=True)


def _kernel_objects(target: str) -> list[Path]:
    folder = _IN_PLACE / f"{target}.dir"
    # A source that has moved leaves its object behind.
    objects = sorted(folder.rglob("*.o"))
    return [path for path in objects if (ROOT / path.relative_to(folder).with_suffix("")).exists()]


def _toolkit() -> Path:
    """The one that compiled the kernels."""
    settings = "".join(path.read_text() for path in _IN_PLACE.glob("*/CMakeCUDACompiler.cmake"))
    return Path(re.findall(r'CUDA_COMPILER_TOOLKIT_ROOT "(.+)"', settings)[0])
