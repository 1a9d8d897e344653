"""The one object that users and the command line talk to."""

from histovault.project.audits import AuditVerbs
from histovault.project.demo import DemoVerbs
from histovault.project.embedding import EmbeddingVerbs
from histovault.project.features import FeatureVerbs
from histovault.project.models import ModelVerbs
from histovault.project.plugins import PluginVerbs
from histovault.project.prediction import PredictionVerbs
from histovault.project.screening import ScreenVerbs
from histovault.project.slide_vectors import SlideVectorVerbs
from histovault.project.training import TrainingVerbs


class Project(
    DemoVerbs,
    PredictionVerbs,
    TrainingVerbs,
    AuditVerbs,
    ScreenVerbs,
    ModelVerbs,
    SlideVectorVerbs,
    EmbeddingVerbs,
    FeatureVerbs,
    PluginVerbs,
):
    """A folder of feature sets, model versions and audits."""
