"""JSON documents that end in the checksum of all their other bytes."""

import json
from collections.abc import Mapping
from typing import Any

import google_crc32c

from histovault_stores.errors import DamagedError, StoreError

FORMAT_VERSION = 1
_SEAL = b',"crc32c":"%08x"}}'
_SEAL_BYTES = len(_SEAL % 0)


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
    except (ValueError, KeyError, TypeError):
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
