"""Screening cohorts."""

from histovault.project.workspace import Workspace


class ScreenVerbs(Workspace):
    """Screening cohorts."""
