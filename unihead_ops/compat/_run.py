"""`python -m unihead_ops run`: runs an unmodified script after `install`."""

import argparse
import multiprocessing.spawn
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unihead_ops.compat._install import install


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m unihead_ops run",
        description="Runs a Python script as `python` would, after unihead_ops.install().",
    )
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="…", help="for the script")
    script = parser.parse_args(argv[:1]).script  # argparse would drop a `--` from the rest.
    if not Path(script).is_file():
        parser.error(f"there is no file {script!r}")

    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(script).resolve().parent)
    _install_here_and_in_workers()
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")


def _install_here_and_in_workers() -> None:
    """A spawned worker imports the script afresh, once it has unpickled what prepares it."""
    install()
    if "forkserver" in multiprocessing.get_all_start_methods():
        # By default that server imports the script itself, where nothing has been installed.
        multiprocessing.set_forkserver_preload(["unihead_ops"])
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_and_install(name: str) -> dict[str, Any]:
        return {**prepare(name), "unihead_ops": _InstallsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = prepare_and_install


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _install_here_and_in_workers, ()
