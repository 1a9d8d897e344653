"""The plugin contract. With `histovault.stats`, this is all that a plugin may import.

Importing it loads neither torch nor pandas, so that listing plugins stays quick.
"""

from histovault.errors import InputError
from histovault.plugin.aggregator import AggregatorSpec, BagOutput, Bags, ModelShape
from histovault.plugin.analysis import AnalysisSpec, AuditSettings, Case, Evidence, Target, Variable
from histovault.plugin.checks.runner import conformance_checks
from histovault.plugin.checks.trial import CheckOptions
from histovault.plugin.encoder import EncoderFamily, EncoderRequest, EncoderSpec, Preprocessing
from histovault.plugin.hooks import CONTRACT_VERSION, hookimpl
from histovault.plugin.tissue import SlideView, TissueFinderSpec, TissueMask

__all__ = [
    "CONTRACT_VERSION",
    "AggregatorSpec",
    "AnalysisSpec",
    "AuditSettings",
    "BagOutput",
    "Bags",
    "Case",
    "CheckOptions",
    "EncoderFamily",
    "EncoderRequest",
    "EncoderSpec",
    "Evidence",
    "InputError",
    "ModelShape",
    "Preprocessing",
    "SlideView",
    "Target",
    "TissueFinderSpec",
    "TissueMask",
    "Variable",
    "conformance_checks",
    "hookimpl",
]
