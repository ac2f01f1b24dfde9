"""The table of subcommands."""

import typer

from unihead_models.cli import deploy, describe, evaluate, train

app = typer.Typer(
    help="Train, evaluate, run and export object detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("data")(describe.data)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("predict")(deploy.predict)
app.command("export")(deploy.export)
app.command("models")(describe.models)
app.command("flops")(describe.flops)
