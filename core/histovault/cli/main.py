"""Puts the commands together, and turns errors into one message and an exit status."""

import io
import logging
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from histovault.cli import (
    audits,
    demo,
    embedding,
    features,
    models,
    plugins,
    prediction,
    screening,
    slide_vectors,
    training,
)
from histovault.cli.common import BAD_INPUT, INTERRUPTED, REFUSED_BY_GATE, SOME_FAILED, print_json
from histovault.errors import USER_ERRORS, DamagedError, InputError, PromotionRefused

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for group in (
    demo,
    embedding,
    features,
    slide_vectors,
    screening,
    training,
    audits,
    models,
    prediction,
    plugins,
):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("histovault"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Embed slides, train models, audit them for confounding, and keep them in a registry."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("histovault"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        command, arguments = typer.main.get_command(app), _project_last(arguments)
        _refuse_repeats(command, arguments)
        command(arguments, prog_name="histovault")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            print("Interrupted. Finished work is kept: run the command again to go on.", file=sys.stderr)
        return int(stop.code or 0)
    except (*USER_ERRORS, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            message += ". Check the path, its permissions and the free space, then run the command again."
        print(f"Error: {message}", file=sys.stderr)
        if "--json" in arguments:
            print_json({"error": message})
        if isinstance(error, PromotionRefused):
            return REFUSED_BY_GATE
        return SOME_FAILED if isinstance(error, DamagedError) else BAD_INPUT
    finally:
        logger.removeHandler(handler)
    return 0


def _refuse_repeats(command: Any, arguments: list[str]) -> None:
    """Of two values for an option that takes one, Typer would keep the last without a word."""
    given: dict[str, str] = {}
    words = iter(arguments)
    while (word := next(words, "--")) != "--":
        command = getattr(command, "commands", {}).get(word, command)
        name, equals, value = word.partition("=")
        for option in command.params:
            if name.startswith("-") and name in (*option.opts, *option.secondary_opts):
                text = name if option.is_flag else f"{name} {value if equals else next(words, '')}"
                if not option.multiple and given.setdefault(option.name, text) != text:
                    raise InputError(f"Both {given[option.name]} and {text} are given. Give one of them.")


def _project_last(arguments: list[str]) -> list[str]:
    """Let the options that every command takes stand before the command too."""
    count = 0
    while count < len(arguments) and arguments[count].partition("=")[0] in ("--project", "--json"):
        count += 2 if arguments[count] == "--project" else 1
    return arguments[count:] + arguments[:count]
