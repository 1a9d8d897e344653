"""Listing and checking plugins."""

from histovault.project.workspace import Workspace


class PluginVerbs(Workspace):
    """Listing and checking plugins."""
