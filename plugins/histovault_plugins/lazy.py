"""Keeps the spec records light: a plugin's code is imported only when it runs."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Lazy:
    """The function or class `MODULE:NAME` of this package."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return resolve_name(f"{__package__}.{self.name}")(*arguments)
