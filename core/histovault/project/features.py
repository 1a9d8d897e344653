"""Importing, exporting and keeping feature sets."""

from histovault.project.workspace import Workspace


class FeatureVerbs(Workspace):
    """Importing, exporting and keeping feature sets."""
