"""The records of the aggregators that follow one paper each."""

from histovault.plugin import AggregatorSpec
from histovault_plugins.lazy import Lazy

SPECS = (
    AggregatorSpec(
        name="dsmil",
        summary="A critical tile, and attention by similarity to it (Li 2021)",
        build=Lazy("aggregators.dsmil:Dsmil"),
        settings={"hidden": 64, "dropout": 0.25, "critical_weight": 0.5},
        training={"learning_rate": 0.003},
    ),
    AggregatorSpec(
        name="transmil",
        summary="Two Nyström attention layers with a convolutional position code between (Shao 2021)",
        build=Lazy("aggregators.transmil:TransMil"),
        settings={"hidden": 128, "heads": 4, "landmarks": 128, "dropout": 0.1},
        spatial=True,
    ),
    AggregatorSpec(
        name="toad",
        summary="Attention pooling for each target, with sex as an input (Lu 2021)",
        build=Lazy("aggregators.toad:Toad"),
        settings={"hidden": 128, "attention_hidden": 64, "dropout": 0.25},
        training={"max_tiles": 512, "remembered_tiles": 64},
        covariates=("sex",),
    ),
    AggregatorSpec(
        name="tilewise",
        summary="A linear model on tiles, averaged over the patient (Fu 2020)",
        build=Lazy("aggregators.tilewise:Tilewise"),
        settings={"tile_weight": 1.0},
        training={"learning_rate": 0.01},
    ),
    AggregatorSpec(
        name="slidegraph",
        summary="EdgeConv layers on the Delaunay graph of the tiles (Lu 2022)",
        build=Lazy("aggregators.slidegraph:SlideGraph"),
        settings={"hidden": 128, "layers": 2, "edge_um": 1000.0, "dropout": 0.25},
        training={"loss": "ranking"},
        needs_coordinates=True,
    ),
    AggregatorSpec(
        name="chief",
        summary="Gated attention with organ text, instance and slide-contrast branches (Wang 2024)",
        build=Lazy("aggregators.chief:Chief"),
        read_checkpoint=Lazy("aggregators.chief:read_checkpoint"),
        settings={
            "hidden": 512,
            "attention_hidden": 256,
            "dropout": 0.25,
            "text_encoder": "",
            "text_width": 768,
            "instance_tiles": 8,
            "instance_weight": 0.1,
            "contrast_weight": 0.1,
            "temperature": 0.1,
            "memory": 256,
        },
        training={
            "learning_rate": 3e-4,
            "schedule": "cosine",
            "epochs": 50,
            "patience": 10,
            "max_tiles": 512,
            "remembered_tiles": 64,
        },
        covariates=("organ",),
    ),
    AggregatorSpec(
        name="titan",
        summary="The published slide encoder on CONCH v1.5 tiles, then the linear model (Ding 2025)",
        licence="non-commercial",
        slide_encoder=Lazy("aggregators.titan:Titan"),
        settings={"source": "MahmoodLab/TITAN", "revision": "main", "most_tiles": 20_000},
        needs_coordinates=True,
        remote_code=True,
        gated=True,
    ),
)
