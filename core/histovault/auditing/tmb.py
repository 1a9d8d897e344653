"""Tumour mutational burden from a MAF file, without the gene that is being predicted."""

import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import fsspec
import pandas as pd

from histovault.cohort.cohort import Cohort
from histovault.cohort.loading import load_cohort
from histovault.errors import InputError

GENE, EFFECT, SAMPLE = "Hugo_Symbol", "Variant_Classification", "Tumor_Sample_Barcode"
PLACE = ("Chromosome", "Start_Position", "Tumor_Seq_Allele2")
NON_SYNONYMOUS = (
    "frame_shift_del",
    "frame_shift_ins",
    "in_frame_del",
    "in_frame_ins",
    "missense_mutation",
    "nonsense_mutation",
    "nonstop_mutation",
    "splice_site",
    "translation_start_site",
)
logger = logging.getLogger(__name__)


def burdens(
    maf: str | os.PathLike[str], targets: Sequence[str], cohort: Cohort, exome_mb: float
) -> pd.DataFrame:
    """Mutations per megabase as text, for each patient and target.

    A patient with several samples gets their mean. One who is not in the file was not sequenced, and is NaN.
    """
    variants = _read(Path(maf).expanduser())
    counted = variants[EFFECT].str.casefold().isin(NON_SYNONYMOUS)
    if not counted.any():
        raise InputError(
            f"{maf} has no non-synonymous variant. Its {EFFECT} must be like 'Missense_Mutation'."
        )
    genes = variants[GENE].str.upper()
    columns = {}
    for index, target in enumerate(targets):
        own = genes.isin([target.upper(), *re.findall(r"[A-Z0-9]+", target.upper())])
        left_out = ", ".join(sorted(set(genes[own]))) or "no gene, since none has that name"
        logger.info("TMB for '%s' comes from the MAF file, and leaves out %s.", target, left_out)
        columns[f"burden {index}"] = (counted & ~own).groupby(variants[SAMPLE]).sum() / exome_mb
    samples = pd.DataFrame(columns).reset_index()
    patients = Cohort(cohort.table.iloc[:, :0], cohort.slides, cohort.samples, has_ids=cohort.has_ids)
    joined = load_cohort([patients, samples], average=list(columns)).table
    return joined[list(columns)].reindex(cohort.table.index).set_axis(list(targets), axis=1)


def _read(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise InputError(
            f"The MAF file {path} does not exist. Give --maf a tab-separated file, plain or gzipped."
        )
    try:
        with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as lines:
            comments = sum(1 for _ in itertools.takewhile(lambda line: line.startswith("#"), lines))
        wanted = {GENE, EFFECT, SAMPLE, *PLACE}
        variants = pd.read_csv(
            path,
            sep="\t",
            skiprows=comments,
            usecols=wanted.__contains__,
            dtype=str,
            na_filter=False,
            index_col=False,
        )
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} is no readable MAF file ({error}). Save it as tab-separated UTF-8."
        ) from None
    if lacking := [name for name in (GENE, EFFECT, SAMPLE) if name not in variants]:
        raise InputError(
            f"{path} lacks the MAF columns {', '.join(lacking)}. Give --maf a tab-separated MAF file."
        )
    # Files merged from several callers list a variant once for each.
    return variants.drop_duplicates() if "Start_Position" in variants else variants
