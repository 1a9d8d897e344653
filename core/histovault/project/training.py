"""Training models."""

from histovault.project.workspace import Workspace


class TrainingVerbs(Workspace):
    """Training models."""
