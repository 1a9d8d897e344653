"""The import, export and features commands."""

import typer

app = typer.Typer()
