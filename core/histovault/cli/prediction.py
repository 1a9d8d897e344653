"""The predict and heatmap commands."""

import typer

app = typer.Typer()
