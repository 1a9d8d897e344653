"""What STAMP calls a set's features. Its slide encoders accept or refuse a file by that name alone."""

import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

from histovault.embedding.method import LOCAL_WEIGHTS
from histovault_stores.recipe import Recipe

SAME_FEATURES = {
    "ctranspath": (768, ()),
    "chief-ctranspath": (768, ()),
    "conch1_5": (768, ("conch-v1.5", "conch_v15")),
    "gigapath": (1536, ()),
    "h-optimus-0": (1536, ("hoptimus0",)),
    "uni": (1024, ("uni_v1",)),
    "uni2": (1536, ("uni_v2",)),
    "virchow": (1280, ()),
    "virchow2": (1280, ()),  # the class token alone, without the mean of the other tokens
    "virchow-full": (2560, ()),
}
"""STAMP's extractors, with their width and the names that histovault and TRIDENT have for them."""
CHECKPOINTS = {
    "7c998680060c8743551a412583fac689db43cec07053b72dfec6dcd810113539": "ctranspath",
    "1646f23001214f74cf432ef0e80b808ee6605143802ae6ed53a87564ddc4924a": "chief-ctranspath",
}
"""The SHA-256 of the two files that STAMP loads into CTransPath's network."""
# STAMP takes NAME-ANYTHING for NAME.
_TAKEN_FOR_ITS_OWN = re.compile(
    rf"({'|'.join(SAME_FEATURES)}|conch|dino-bloom|h-optimus-1|musk|mstar|plip|ticon)(-|$)", re.IGNORECASE
)
logger = logging.getLogger(__name__)


def stamp_extractor(recipe: Recipe) -> str:
    """STAMP's name for these features if it makes the same, else one that it takes for none of its own."""
    name, source = recipe.encoder or "unknown", recipe.source or ""
    if source == "imported from STAMP files" and name not in SAME_FEATURES:
        return name
    theirs = next(
        (
            own
            for own, (width, others) in SAME_FEATURES.items()
            if name in (own, *others) and width == recipe.width
        ),
        None,
    )
    if theirs and source.startswith(LOCAL_WEIGHTS):
        weights = Path(source.removeprefix(LOCAL_WEIGHTS))
        if theirs == "ctranspath" and (published := CHECKPOINTS.get(_sha256(weights))):
            return published
        logger.warning("If %s holds the published weights, add --extractor %s.", weights, theirs)
    elif theirs:
        return theirs
    return f"histovault-{name}" if _TAKEN_FOR_ITS_OWN.match(name) else name


def _sha256(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
