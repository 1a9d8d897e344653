"""The plugins commands."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from histovault.cli.common import (
    SOME_FAILED,
    JsonOption,
    ProjectOption,
    SchedulerOption,
    key_values,
    print_json,
    print_table,
)
from histovault.project.facade import Project

app = typer.Typer()
plugins = typer.Typer(no_args_is_help=True, help="List, check and start plugins.")
app.add_typer(plugins, name="plugins")


@plugins.command("list")
def list_plugins(project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """Show every encoder, aggregator, analysis and tissue finder, and the plugins that did not load."""
    found = Project(project).plugins()
    if as_json:
        print_json(vars(found))
        return
    print_table(
        [
            {name: row[name] for name in ("kind", "name", "package", "version", "licence")}
            | {"access": [term.replace("_", " ") for term in ("gated", "remote_code") if row[term]]}
            | {"summary": row["summary"]}
            for row in found.plugins
        ]
    )
    if found.problems:
        print("\nLeft out:")
        print_table(found.problems)


@plugins.command()
def check(
    name: Annotated[str, typer.Argument(help="A plugin's name, a package's name, or a Python file.")],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One of the plugin's settings.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(exists=True, help="An encoder's local weights.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the plugin run its publisher's code.")
    ] = False,
    scheduler: SchedulerOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test a plugin against the contract, and say what to change."""
    report = Project(project, scheduler=scheduler).check_plugin(
        name, settings=key_values(settings, "--set"), weights=weights, trust_remote_code=trust_remote_code
    )
    if as_json:
        print_json({"passed": report.passed, "checks": report.checks})
    else:
        print(report)
    if not report.passed:
        raise typer.Exit(SOME_FAILED)


@plugins.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, which names the package.")],
    kind: Annotated[
        str, typer.Option(metavar="encoder|aggregator|analysis|tissue", help="The kind of plugin.")
    ],
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a small working plugin package with its own tests."""
    made = Project(project).new_plugin(folder, kind)
    if as_json:
        print_json(made)
        return
    code = folder / "src" / made["module"]
    print(f"Wrote the {made['kind']} '{made['name']}'. Its code is in {code}. Next:")
    print(f"  pip install -e {shlex.quote(made['folder'])}")
    print(f"  histovault plugins check {made['name']}")
