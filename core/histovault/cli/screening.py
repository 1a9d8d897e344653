"""The screen command."""

import typer

app = typer.Typer()
