"""What the plots share. It is apart from `drawing`, so that pictures need not import figures."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from unihead_models.common.drawing import caption_font
from unihead_models.common.files import write_bytes
from unihead_models.errors import UserError


def check_plot_path(path: Path) -> None:
    """Raise unless a path's suffix names a format for plots."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".svg", ".pdf"):
        raise UserError(f"Cannot write {path}: a plot is a .png, .jpg, .svg or .pdf file.")


def save_figure(figure: Figure, path: Path) -> None:
    """Write a plot in the format that its suffix names."""
    check_plot_path(path)
    contents = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(contents, format=path.suffix[1:].lower(), dpi=110)
    write_bytes(path, contents.getbuffer())


def name_font(size: int) -> FontProperties:
    """Return the font for class names in a plot."""
    return FontProperties(fname=str(caption_font(size).path), size=size)
