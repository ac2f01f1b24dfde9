"""The `unihead` command.

Each subcommand imports torch and the rest only when it runs, so that `--help` answers at once.
"""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from unihead_models.errors import UserError

_EXTRA = (
    "av",
    "faster_coco_eval",
    "filelock",
    "lightning",
    "lxml",
    "matplotlib",
    "pycocotools",
    "safetensors",
    "scipy",
    "timm",
    "typer",
    "yaml",
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit. A user's mistake ends in one message, with status 1."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        sys.exit(
            f"Error: `unihead` needs {', '.join(missing)}. In the project's folder, run: "
            'pip install ".[models]"'
        )
    from unihead_models.cli.app import app
    from unihead_models.common.terminal import say

    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            # Our own limit on an image's pixels is lower than Pillow's, and is an error.
            warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
            app(arguments, prog_name="unihead")
    except (UserError, OSError) as error:
        say(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in _OUT_OF_MEMORY):
            raise
        say("Error: out of memory. Use a smaller --image-size or, to train, a larger --accumulate.")
    sys.exit(1)
