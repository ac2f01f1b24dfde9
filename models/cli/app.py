"""The table of subcommands."""

from importlib.metadata import version
from typing import Annotated

import typer

from unihead_models.cli import deploy, describe, evaluate, train

app = typer.Typer(
    help="Train, evaluate, run and export object detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"unihead-ops {version('unihead-ops')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command("data")(describe.data)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("predict")(deploy.predict)
app.command("export")(deploy.export)
app.command("models")(describe.models)
app.command("flops")(describe.flops)
