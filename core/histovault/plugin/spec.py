"""What the spec records of all kinds share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from histovault.errors import InputError, unknown_name

TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A named plugin record.

    Attributes:
        name: What users type.
        summary: One line for `plugins list`.
        licence: The terms of use, where they are not those of the plugin's package.
        settings: Each setting that users may change, with its default.
    """

    name: str
    summary: str = ""
    licence: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)


def merge_settings(
    owner: str, defaults: Mapping[str, Any], given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Lay the user's settings over the defaults. Each takes its default's type; unknown ones are refused."""
    merged = dict(defaults)
    for key, value in (given or {}).items():
        if key not in defaults:
            raise unknown_name(f"'{owner}' setting", key, defaults)
        kind = type(defaults[key])
        try:
            if kind is bool:
                merged[key] = TRUTH[str(value).strip().lower()]
            else:
                merged[key] = kind(str(value)) if kind in (int, float, str) else value
        except (KeyError, ValueError):
            raise InputError(
                f"The setting '{key}' of '{owner}' cannot be '{value}'. Give a value like {defaults[key]!r}."
            ) from None
    return merged
