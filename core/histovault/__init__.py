"""A feature store and model registry for computational pathology that audits models for confounding."""

from histovault.cohort.options import TableOptions
from histovault.errors import DamagedError, InputError, PromotionRefused, RegistryError, StoreError
from histovault.project.audit_tables import audit, compare, read_audit, simulate
from histovault.project.facade import Project

__all__ = [
    "DamagedError",
    "InputError",
    "Project",
    "PromotionRefused",
    "RegistryError",
    "StoreError",
    "TableOptions",
    "audit",
    "compare",
    "read_audit",
    "simulate",
]
