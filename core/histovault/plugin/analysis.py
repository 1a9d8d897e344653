"""The contract for analyses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from histovault.plugin.spec import Spec


@dataclass(frozen=True, kw_only=True)
class AnalysisSpec(Spec):
    """An analysis."""

    run: Callable[..., Any]
