"""The four hooks. A plugin is a module, named in the `histovault` entry-point group, that implements any."""

from collections.abc import Iterable

import pluggy

from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.analysis import AnalysisSpec
from histovault.plugin.encoder import EncoderFamily, EncoderSpec
from histovault.plugin.tissue import TissueFinderSpec

GROUP = "histovault"

CONTRACT_VERSION = 1
"""Rises when the contract gains something. A plugin that needs it sets `NEEDS_CONTRACT` in its module."""

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def register_encoders() -> Iterable[EncoderSpec | EncoderFamily]:
    """Offer encoders: from pixels to vectors."""
    return ()


@hookspec
def register_aggregators() -> Iterable[AggregatorSpec]:
    """Offer aggregators: from a patient's vectors to outputs."""
    return ()


@hookspec
def register_analyses() -> Iterable[AnalysisSpec]:
    """Offer analyses: from scores, labels and covariates to tables, figures and findings."""
    return ()


@hookspec
def register_tissue_finders() -> Iterable[TissueFinderSpec]:
    """Offer tissue finders: from a slide to a mask."""
    return ()
