"""Embedding slides."""

from histovault.project.workspace import Workspace


class EmbeddingVerbs(Workspace):
    """Embedding slides."""
