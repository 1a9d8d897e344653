"""Appends each command's own help to the command reference, so that the two cannot differ."""

from collections.abc import Iterator
from typing import Any

import typer

from histovault.cli.main import app


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "commands.md":
        return markdown
    return "\n".join([markdown, *_sections(typer.main.get_command(app), "histovault", None)])


def _sections(command: Any, name: str, parent: Any) -> Iterator[str]:
    context = command.context_class(command, info_name=name, parent=parent, terminal_width=100)
    if hasattr(command, "commands"):
        for child_name, child in command.commands.items():
            yield from _sections(child, child_name, context)
    else:
        yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
