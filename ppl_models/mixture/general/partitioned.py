"""Bind a mixture of any emissions to a Dask DataFrame, learning over all the partitions."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.mixture.general import identification
from ppl_models.mixture.general.bound import SEARCH_ROWS, BoundUnits
from ppl_models.mixture.general.reading import GeneralEncoding, MixtureFrame, pinned_in, read_frame
from ppl_models.mixture.general.specification import GeneralSpecification
from ppl_models.mixture.partitioned import components_in, require_names
from ppl_models.observations.partitioned import design_of, profiles_of
from ppl_models.results.partitioned import Partitioned, Reader, Rows, kept_frames
from ppl_models.tables.partitions import Partitions, as_dask_frame, joined


def partitions(
    model: GeneralSpecification, data: Any, fitted: object, **roles: Hashable
) -> Partitions:
    """Describe the data's partitions, which must keep each group or subject together."""
    require_names(roles)
    # A new subject's effects are estimated from all of that subject's rows.
    together = model.key_columns[-1:] or None
    frame = as_dask_frame(data, model.observed_columns[0])
    return Partitions(frame, [*model.columns, *roles.values()], together)


def _sample(frame: pd.DataFrame, read: Reader, share: float) -> MixtureFrame:
    bound = read(frame)
    assert isinstance(bound, BoundUnits)
    sample = bound.subsample(int(share * len(frame)) + 1).training_data
    return replace(
        sample, weights=np.ones(len(sample)) if sample.weights is None else sample.weights
    )


def bind(
    model: GeneralSpecification, source: Partitions, **roles: Hashable
) -> Partitioned[BoundUnits]:
    """Learn the encoding from all the partitions, and take a sample of rows for the starts."""
    if model.subject is not None:
        raise DataError(
            "Random effects cannot be fitted on a Dask DataFrame. Fit a sample of the subjects in "
            f"memory, or one model each with by={model.subject!r} and no (1 | ...) term."
        )
    frames, n_rows = kept_frames(source)
    check = functools.partial(read_frame, model, training=True)
    profiles, checked = profiles_of(model, frames, check), frames.derive(check)
    designs = {
        prefix: design_of(
            formula.plain, checked.derive(pd.DataFrame.filter, formula.columns), n_rows, SEARCH_ROWS
        )
        for prefix, formula in model.formulas.items()
    }
    components = components_in(frames, roles.get("labels"), model.n_components)
    template = BoundUnits(model, GeneralEncoding(profiles, designs, components), None)
    read = functools.partial(template.on_partition, **roles)
    samples = frames.map(_sample, read, SEARCH_ROWS / n_rows)
    sample = MixtureFrame(
        joined([each.frame for each in samples]),
        np.hstack([each.weights for each in samples]),
        np.hstack([each.labels for each in samples]) if "labels" in roles else None,
    )
    encoding = replace(
        template.encoding,
        no_rows=sample.frame.iloc[:0].copy(),
        pinned=pinned_in(sample),
        n_unidentified=identification.n_unidentified(template.with_source(sample)),
    )
    template = replace(template, encoding=encoding)
    return Partitioned.of(template, Rows(source, read), frames, template.with_source(sample))
