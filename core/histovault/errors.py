"""The errors that users are meant to read. Anything else is a bug and keeps its traceback."""

import difflib
from collections.abc import Iterable

from histovault_registry.errors import PromotionRefused, RegistryError
from histovault_stores.errors import DamagedError, StoreError

__all__ = [
    "USER_ERRORS",
    "DamagedError",
    "InputError",
    "MachineError",
    "PromotionRefused",
    "RegistryError",
    "StoreError",
    "listing",
    "printable",
    "unknown_name",
]


class InputError(ValueError):
    """Bad input. The message names the file, row or option, and the remedy."""


class MachineError(InputError):
    """A fault of the machine, such as its GPU or a mount. The same input may do well on another."""


USER_ERRORS = (InputError, StoreError, RegistryError)


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a message, cutting a long list short."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a hint."""
    choices = list(known)
    near = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean '{near[0]}'?" if near else ""
    rest = f" Choose from: {listing(choices, 40)}." if choices else " There are none."
    return InputError(f"There is no {what} '{name}'.{hint}{rest}")


def printable(text: str) -> str:
    """Users' text for a terminal or a figure, with a space for each control character."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
