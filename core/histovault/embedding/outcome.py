"""What happened to one slide."""

from __future__ import annotations

from typing import Literal, NamedTuple

from histovault.embedding.blur import focus_doubt
from histovault_stores.bag import SlideRecord


class Fault(NamedTuple):
    """Why one worker could not do a slide that another may. It never counts against stored features.

    Attributes:
        kind: `worker` if it can do no slide, as when its GPU or its store fails. `absent` if it sees no such
            file, `mount` if its system fails to read it, `hang` if a read does not end, else `unread`.
        reason: The cause and the remedy.
    """

    kind: Literal["worker", "absent", "mount", "hang", "unread"]
    reason: str


class Outcome(NamedTuple):
    """A row of the table that `embed` gives. `status` is `written`, `cached`, `empty` or `failed`."""

    slide: str
    status: str
    tiles: int
    reason: str

    @classmethod
    def failed(cls, slide: str, reason: str) -> Outcome:
        return cls(slide, "failed", 0, reason)

    @classmethod
    def of(
        cls, slide: str, record: SlideRecord, status: str, slide_mpp: float | None, tile_px: int
    ) -> Outcome:
        """The row for a stored slide, with whatever its owner should know."""
        notes = [record.tissue_note] if record.tissue_note else []
        if not record.tiles:
            return cls(slide, "empty", 0, " ".join([record.reason or "", *notes]).strip())
        if record.dropped_tiles:
            notes.append(f"{record.dropped_tiles} tiles could not be decoded and were dropped.")
        if doubt := focus_doubt(record):
            notes.append(doubt)
        if (
            slide_mpp
            and record.mpp
            and record.mpp_source == "slide"
            and abs(record.mpp / slide_mpp - 1) > 0.05
        ):
            notes.append(f"Its own {record.mpp:.4g} mpp was used; an `mpp` column overrides that.")
        if record.tile_level0_px and (enlargement := tile_px / record.tile_level0_px) > 1.25:
            notes.append(
                f"The scan is coarser than --mpp, so its tiles were enlarged {enlargement:.1f} times."
            )
        return cls(slide, status, record.tiles, " ".join(notes))
