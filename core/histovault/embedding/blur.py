"""How much of a slide may be out of focus. The client imports this, so it imports nothing heavy."""

from histovault_stores.bag import SlideRecord

MAX_BLURRED_SHARE = 0.5
DOUBTFUL_BLURRED_SHARE = 0.2


def focus_refusal(blurred_share: float | None) -> str | None:
    """Why a slide with this share of its tissue out of focus fails, if it does."""
    if blurred_share is None or blurred_share <= MAX_BLURRED_SHARE:
        return None
    return (
        f"{blurred_share:.0%} of its tissue is out of focus, which would give misleading features. "
        "Rescan it, or add --keep-blurred."
    )


def focus_doubt(record: SlideRecord) -> str | None:
    """What the owner of a stored slide should know about its focus."""
    share = record.blurred_share or 0
    return f"{share:.0%} of its tissue is out of focus." if share >= DOUBTFUL_BLURRED_SHARE else None
