"""A fresh clone and a fresh environment, with a shell in which to type the docs' commands."""

import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


class Newcomer:
    """Has `borrowed` already installed, which saves downloading gigabytes, and nothing else."""

    def __init__(self, folder, borrowed):
        self.clone, self.elsewhere = folder / "clone", folder / "elsewhere"
        self.prefix = folder / "environment"
        self.elsewhere.mkdir()
        _copy_source(self.clone)
        venv.create(self.prefix, symlinks=True, with_pip=True)
        _link_distributions(borrowed, folder / "borrowed")
        packages = Path(sysconfig.get_path("purelib", vars={"base": self.prefix}))
        (packages / "borrowed.pth").write_text(str(folder / "borrowed"), encoding="utf-8")
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "PYTEST", "UNIHEAD"))
        }
        self.variables["PATH"] = f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def type(self, command, folder, **variables):
        """Returns all that a command prints. It must succeed."""
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env={**self.variables, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        assert done.returncode == 0, f"{command}\n{done.stdout[-6000:]}"
        return done.stdout


def _copy_source(clone):
    """What a clone would hold if the working tree were committed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)


def _link_distributions(requirements, folder):
    """The links lie outside the environment, where pip reads but never uninstalls."""
    folder.mkdir()
    pending, seen = list(map(Requirement, requirements)), set()
    while pending:
        requirement = pending.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        distribution = importlib.metadata.distribution(requirement.name)
        extras = [{"extra": extra} for extra in requirement.extras or [""]]
        for needed in map(Requirement, distribution.requires or []):
            if needed.marker is None or any(map(needed.marker.evaluate, extras)):
                pending.append(needed)
        if distribution.name != "unihead-ops":
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(distribution.locate_file(name))
