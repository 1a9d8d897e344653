"""The plugins commands."""

import typer

app = typer.Typer()
