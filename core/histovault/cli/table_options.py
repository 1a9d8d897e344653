"""The options of every command that reads a cohort or prediction table."""

from typing import Annotated

import typer

PatientColumnOption = Annotated[
    str | None, typer.Option("--patient-column", metavar="COLUMN", help="The column of patient ids.")
]
SlideColumnOption = Annotated[
    str | None, typer.Option("--slide-column", metavar="COLUMN", help="The column of slide names.")
]
MissingOption = Annotated[
    list[str] | None,
    typer.Option("--missing", metavar="VALUE", help="Take this value as not known. May be repeated."),
]
SkipConflictsOption = Annotated[
    bool,
    typer.Option("--skip-conflicts", help="Where a patient's rows disagree, take the value as not known."),
]
PositiveOption = Annotated[
    str | None, typer.Option("--positive", metavar="CLASS", help="The class that a high score stands for.")
]
SiteColumnOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The column of hospitals, if its heading does not tell.")
]
SingleSiteOption = Annotated[bool, typer.Option("--single-site", help="State that there is one hospital.")]
OneSlideOption = Annotated[
    bool, typer.Option("--one-slide-per-patient", help="State so, where the table names no patients.")
]
