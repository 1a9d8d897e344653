"""Auditing models."""

from histovault.project.workspace import Workspace


class AuditVerbs(Workspace):
    """Auditing models."""
