"""Asking the registry."""

from histovault.project.workspace import Workspace


class ModelVerbs(Workspace):
    """Asking the registry."""
