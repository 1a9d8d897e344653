"""The records. Every histovault command imports this file, so the code behind them is imported on use."""

from pkgutil import resolve_name

from histovault.plugin import (
    AggregatorSpec,
    AnalysisSpec,
    EncoderSpec,
    Preprocessing,
    TissueFinderSpec,
    hookimpl,
)


def on_use(name):
    return lambda *arguments: resolve_name(f"histovault_example.{name}")(*arguments)


@hookimpl
def register_tissue_finders():
    yield TissueFinderSpec(
        name="darker-than-glass",
        summary="Whatever is darker than a threshold",
        find=on_use("tissue:find"),
        settings={"threshold": 215},
    )


@hookimpl
def register_encoders():
    yield EncoderSpec(
        name="stain-quantiles",
        summary="Quantiles of haematoxylin and eosin",
        build=on_use("encoder:StainQuantiles"),
        preprocessing=Preprocessing(mean=(0, 0, 0), std=(1, 1, 1), input_px=64),
        width=16,
    )


@hookimpl
def register_aggregators():
    yield AggregatorSpec(
        name="noisy-or",
        summary="A patient is positive if any tile is",
        build=on_use("aggregator:NoisyOr"),
        settings={"hidden": 32},
        training={"learning_rate": 0.01},
    )


@hookimpl
def register_analyses():
    yield AnalysisSpec(
        name="drift",
        summary="Scores that move with the column scan_order",
        run=on_use("analysis:drift"),
        scope="target",
    )
