"""Model names, aliases, and references such as `NAME@3`."""

import re

from histovault_registry.errors import RegistryError

MOST_CHARACTERS = 200
# MLflow forbids two characters that biomarkers' names have, so it gets look-alikes that nobody types.
_FORBIDDEN, _LOOK_ALIKES = "/:", "\N{DIVISION SLASH}\N{MODIFIER LETTER COLON}"
_TO_MLFLOW, _FROM_MLFLOW = str.maketrans(_FORBIDDEN, _LOOK_ALIKES), str.maketrans(_LOOK_ALIKES, _FORBIDDEN)


def to_mlflow(name: str) -> str:
    """The name under which MLflow knows a model."""
    return name.translate(_TO_MLFLOW)


def from_mlflow(name: str) -> str:
    """The name under which users know a model."""
    return name.translate(_FROM_MLFLOW)


def check_model_name(name: str) -> None:
    """Refuse a name that could not be registered or referred to. Call it before any training."""
    usable = name == name.strip() and name.isprintable() and "@" not in name and not name.startswith(".")
    if not (usable and 0 < len(name) <= MOST_CHARACTERS):
        raise RegistryError(
            f"A model cannot be named {name[: MOST_CHARACTERS + 1]!r}. Use up to {MOST_CHARACTERS} "
            "printable characters, with no '@', no '.' at the start and no space at either end."
        )


def check_alias(alias: str) -> None:
    """Refuse an alias that MLflow reserves, or that would be read as a version."""
    reserved = re.fullmatch(r"latest|v?\d+", alias, re.IGNORECASE)
    if reserved or not re.fullmatch(rf"[\w-]{{1,{MOST_CHARACTERS}}}", alias):
        raise RegistryError(
            f"An alias cannot be {alias!r}. Use letters, digits, '_' and '-', as in 'production'. "
            "'latest', numbers and names like 'v1' stand for versions."
        )
