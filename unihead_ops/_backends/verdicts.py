"""Keeps the first-use check's verdicts on disk, each under a digest of all that it depends on."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from unihead_ops._backends.libraries import PACKAGE, built_library


class Verdict:
    """One file. Ranks that start together each write a whole one, and any of those will do."""

    def __init__(self, device: torch.device, *subject: str) -> None:
        card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        self._facts = repr((*subject, *card, *_software()))
        digest = hashlib.sha256(self._facts.encode()).hexdigest()[:16]
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self.path = Path(home, "unihead-ops", f"{subject[0]}-{digest}.json")
        self.failure: str | None = None

    def is_stored(self) -> bool:
        """Reads `failure`. A file that is damaged counts as none."""
        try:
            stored = json.loads(self.path.read_bytes())
            self.failure = stored["failure"]
            return bool(stored["facts"] == self._facts)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def store(self, failure: str | None) -> str | None:
        """Where nothing can be written, the next process checks again."""
        if self.path.is_absolute():  # It is not, for a user who has no home.
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                    draft = Path(folder, self.path.name)
                    draft.write_text(json.dumps({"facts": self._facts, "failure": failure}))
                    draft.replace(self.path)
        return failure


@functools.cache
def _software() -> tuple[object, ...]:
    triton = [found.version for found in importlib.metadata.distributions(name="triton")]
    # An image that shares this cache may lack the compiler that Triton needs.
    has_compiler = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    return _driver(), torch.__version__, triton, has_compiler, _build()


def _driver() -> str:
    """The kernel module's release, where a container shows it, and the CUDA version."""
    release, version = "", ctypes.c_int()
    with contextlib.suppress(OSError):
        release = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{release} CUDA {version.value}"


def _build() -> str:
    digest = hashlib.sha256()
    folders = (PACKAGE / name for name in ("_core", "_backends", "ops"))
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    for path in filter(None, [*sources, built_library("cuda")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
