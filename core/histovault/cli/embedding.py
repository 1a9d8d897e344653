"""The embed command."""

import typer

app = typer.Typer()
