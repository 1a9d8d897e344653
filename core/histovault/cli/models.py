"""The models and ui commands."""

import typer

app = typer.Typer()
