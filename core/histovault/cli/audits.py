"""The audit command."""

import typer

app = typer.Typer()
