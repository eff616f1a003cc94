"""``by=`` on a Dask DataFrame: each worker fits the keys whose rows it has, as one batch."""

import functools
import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.checkpoints import signature
from ppl_models.results.partitioned import Partitioned, Rows
from ppl_models.tables import columns
from ppl_models.tables.keys import has_key, in_key_order, key_names
from ppl_models.workflow.fits import made
from ppl_models.workflow.keys import fit_each


def _fit_keys(
    frame: pd.DataFrame, model: Any, by: Any, inputs: Any, settings: dict[str, Any]
) -> Any:
    """Fit one partition's keys. The fits drop their rows, so that those stay on the worker."""
    problems = model.bind_each(frame, by, **inputs)
    if path := settings.get("checkpoint"):
        settings = settings | {
            "checkpoint": f"{os.fspath(path)}.{signature(repr(list(problems.keys)))[:16]}"
        }
    results = fit_each(model, problems, **settings)
    for key, result in results.items():
        if not isinstance(result, DataError):
            fit = made(result)
            problem, report = fit.bound, fit.report
            assert report is not None
            light = Partitioned(
                problem.without_data(),
                problem.n_observations,
                problem.fingerprint,
                problem.n_parameters,
            )
            if report.log_likelihoods is None:
                report = replace(report, log_likelihoods=np.array([fit.log_likelihood]))
            results[key] = type(fit)(light, fit.values, fit.draws, report)
    return results


def _rows_of(frame: pd.DataFrame, by: Any, key: Any) -> pd.DataFrame:
    return frame[has_key(frame, by, key)]


def fit_keys(
    model: Any, data: Any, by: Any, inputs: Mapping[str, Any], **settings: Any
) -> dict[Hashable, Any]:
    """Each key's fit, or the `DataError` that its rows raise."""
    if not model.has_keys_on_dask:
        raise DataError(
            f"{type(model).__name__} takes by= only for data in memory. On Dask, fit each key's "
            "rows in turn."
        )
    whole, keys = model.partitions(data, **inputs), key_names(by)
    whole = replace(whole, names=whole.names and [*whole.names, *keys])
    parts = replace(whole, together=keys).with_known_categories(whole.together or ()).parts()
    found = parts.map(_fit_keys, model, by, inputs, settings | {"progress": False})
    results = {key: result for some in found for key, result in some.items()}
    columns.require_rows(len(results))
    for key, fit in results.items():
        if not isinstance(fit, DataError):
            own = replace(whole, chosen=functools.partial(_rows_of, by=by, key=key))
            read = functools.partial(fit.bound.on_partition, **inputs)
            fit.problem.rows = Rows(own, read)
    return in_key_order(results, by)
