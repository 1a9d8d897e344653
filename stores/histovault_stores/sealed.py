"""JSON documents that end in the checksum of all their other bytes."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

import google_crc32c

from histovault_stores.errors import DamagedError, StoreError

FORMAT_VERSION = 1
MAX_NUMBER = 2**63
_SEAL = b',"crc32c":"%08x"}}'
_SEAL_BYTES = len(_SEAL % 0)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int, float),
    "float": (int, float),
    "bool": (bool,),
    "str": (str,),
    "Literal": (str,),
    "tuple": (list,),
    "Mapping": (dict,),
}
Schema = Mapping[str, tuple[type, ...]]
"""The types that each member of a JSON object may have."""


def seal(attributes: Mapping[str, Any], **head: Any) -> bytes:
    """The document `{**head, "attributes": {"format_version": …, **attributes, "crc32c": …}}`."""
    document = {**head, "attributes": {"format_version": FORMAT_VERSION, **attributes}}
    # NumPy's scalars become plain numbers.
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, default=lambda value: value.tolist())
    body = text.encode()[:-2]
    return body + _SEAL % google_crc32c.value(body)


def unseal(content: bytes, what: str) -> dict[str, Any]:
    """The attributes of a sealed document. `what` names it in errors."""
    body = content[:-_SEAL_BYTES]
    whole = content[-_SEAL_BYTES:] == _SEAL % google_crc32c.value(body)
    try:
        attributes = json.loads(content)["attributes"]
        version = int(attributes["format_version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise DamagedError(f"{what} is cut short or changed") from None
    if version > FORMAT_VERSION:
        # A later format may be sealed in another way, so its version is named in either case.
        problem = f"{what} has format version {version}, and this histovault reads version {FORMAT_VERSION}"
        if whole:
            raise StoreError(f"{problem}. Upgrade histovault.")
        raise DamagedError(f"{problem}: upgrade histovault, or else the file was changed")
    if not whole:
        raise DamagedError(f"{what} fails its checksum")
    return attributes


def schema_of(record: type) -> Schema:
    """The JSON types of a dataclass's fields."""
    return {field.name: _JSON_TYPES.get(re.split(r"\W", str(field.type))[0], ()) for field in fields(record)}


def check_members(members: dict[str, Any], schema: Schema, required: Collection[str], what: str) -> None:
    """Refuse an object that another program has sealed wrongly. Members outside the schema are let be."""
    for name in required:
        if members.get(name) is None:
            raise DamagedError(f"{what} lacks '{name}'")
    for name, value in members.items():
        if (kinds := schema.get(name)) and value is not None:
            kind = type(value)
            if (
                kind not in kinds
                or (kind in (int, float) and not abs(value) < MAX_NUMBER)
                or (kind is str and not value.isascii() and _HALF_CHARACTER.search(value))
            ):
                raise DamagedError(f"{what} has an impossible '{name}'")
