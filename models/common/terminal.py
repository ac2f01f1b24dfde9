"""Terminal output in which class and file names stay plain text.

Results go to standard output; notes, progress and errors go to standard error.
"""

import re
from collections.abc import Iterable, Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Table

# Controls, line separators, the marks that reverse the text after them, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_results = Console(markup=False, emoji=False, highlight=False)
_notes = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: object) -> str:
    """Spell out control characters, which a terminal would obey and a font cannot draw."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """List some names, and count the rest."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def counted(count: int, noun: str) -> str:
    """Spell "1 class" or "2,000 classes"."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def say(line: str) -> None:
    """Print one line of commentary."""
    _notes.print(printable(line), soft_wrap=True)


def show(line: str) -> None:
    """Print one line of a result."""
    _results.print(printable(line), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a result table whose first column holds names, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD)
    for column, title in enumerate(header):
        table.add_column(printable(title), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    _results.print(table)


def cell(value: object) -> str:
    """Spell a name, a count or a score."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
    return "–" if value is None else printable(value)


def progress_bar(enabled: bool = True) -> progress.Progress:
    """Return a bar with the time left, which shows only on a terminal and vanishes when done."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=_notes,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
        disable=not (enabled and _notes.is_terminal),
    )
