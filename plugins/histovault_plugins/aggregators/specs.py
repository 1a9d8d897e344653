"""The records of the built-in aggregators."""

from histovault.plugin import AggregatorSpec, hookimpl
from histovault_plugins.aggregators import literature
from histovault_plugins.lazy import Lazy

ATTENTION_SETTINGS = {"hidden": 128, "attention_hidden": 64, "dropout": 0.25}
ATTENTION_TRAINING = {"max_tiles": 512, "remembered_tiles": 64}


@hookimpl
def register_aggregators() -> list[AggregatorSpec]:
    return [
        AggregatorSpec(
            name="blend",
            summary="The default: abmil and linear together, weighed on validation patients",
            build=Lazy("aggregators.abmil:Abmil"),
            settings=ATTENTION_SETTINGS,
            training={**ATTENTION_TRAINING, "linear_share": 0.5, "decorrelation": 15.0},
        ),
        AggregatorSpec(
            name="linear",
            summary="Ridge logistic or Cox regression on the mean vector",
            pooled=True,
            training={"decorrelation": 15.0},
        ),
        AggregatorSpec(
            name="mlp",
            summary="One hidden layer on the mean vector, with a pairwise ranking loss",
            build=Lazy("aggregators.mlp:Mlp"),
            settings={"hidden": 0, "dropout": 0.25},
            training={"loss": "ranking", "batch_size": 128},
            pooled=True,
        ),
        AggregatorSpec(
            name="abmil",
            summary="Gated attention pooling (Ilse 2018)",
            build=Lazy("aggregators.abmil:Abmil"),
            settings=ATTENTION_SETTINGS,
            training=ATTENTION_TRAINING,
        ),
        AggregatorSpec(
            name="clam",
            summary="Gated attention, single or per class, with an instance loss (Lu 2021)",
            build=Lazy("aggregators.clam:Clam"),
            settings={**ATTENTION_SETTINGS, "per_class": False, "instance_tiles": 8, "instance_weight": 0.3},
            training=ATTENTION_TRAINING,
        ),
        *literature.SPECS,
    ]
