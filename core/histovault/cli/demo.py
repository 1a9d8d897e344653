"""The demo command."""

import shlex
import textwrap

import typer

from histovault import Project
from histovault.cli.common import JsonOption, ProjectOption, command_name, nearby, print_json

app = typer.Typer()


@app.command()
def demo(project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """Run the whole job on drawn slides: one model passes its audit, and one is caught."""
    vault = Project(project)
    models = vault.demo()
    if as_json:
        print_json({"project": vault.path, "models": [model._asdict() for model in models]})
        return
    for model in models:
        print(f"\n{model.model}: AUROC {model.auroc:.2f}, {model.verdict}.")
        print(
            "  Promoted to 'production'."
            if model.promoted
            else textwrap.indent(f"Refused: {model.refusal}", "  ")
        )
        print(f"  Report: {nearby(model.report)}")
    slide = shlex.quote(nearby(vault.path / "demo" / "slides" / "S02.svs"))
    option = f" --project {shlex.quote(str(project))}" if project else ""
    print("\nOpen the reports in a browser. Then try:")
    for command in (
        "models list",
        "models show demo-marker",
        f"predict demo-tumour@production {slide}",
        f"heatmap demo-tumour@production {slide}",
        "ui",
    ):
        print(f"  {command_name()} {command}{option}")
