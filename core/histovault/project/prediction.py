"""Using a model on slides."""

from histovault.project.workspace import Workspace


class PredictionVerbs(Workspace):
    """Using a model on slides."""
