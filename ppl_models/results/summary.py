"""A fit's parameters as a table with one row per entry."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import require_known
from ppl_models.core.parameters import Values
from ppl_models.inference.laplace import Approximation

if TYPE_CHECKING:
    from ppl_models.results.fit import Fit


def tabulate(
    fit: "Fit[Any]",
    approximation: Approximation | None,
    var_names: str | Sequence[str] | None,
    options: dict[str, Any],
) -> pd.DataFrame:
    layout, parameters = fit.problem.layout, fit.problem.parameters
    available = [name for name in layout.dims if not approximation or name in approximation.draws]
    names = [var_names] if isinstance(var_names, str) else list(var_names or available)
    for name in names:
        require_known("parameter", name, available)
    chosen = {
        name: parameters[name].varies
        if approximation and name in parameters
        else np.ones(layout.shape(name), bool)
        for name in names
    }
    entries = [entry for name, mask in chosen.items() for entry in layout.entries(name, mask)]

    def flat(values: Values) -> np.ndarray:
        return np.concatenate(
            [np.asarray(values[name])[..., mask] for name, mask in chosen.items()], -1
        )

    estimate = pd.DataFrame({"estimate": flat(fit.values)}, entries)
    if approximation is None:
        return estimate
    import arviz as az

    # As one variable, because ArviZ does not label several in the order of their own axes.
    draws, undetermined = approximation
    options = {
        "kind": "all" if fit.method == "nuts" else "stats",
        "round_to": "none",
    } | options
    with np.errstate(invalid="ignore", divide="ignore"):
        table = pd.DataFrame(
            az.summary(az.from_dict({"posterior": {"entry": flat(draws)}}), **options)
        ).set_axis(entries)
    if undetermined:
        table.loc[flat(undetermined)] = np.nan
    return table if fit.draws is not None else pd.concat([estimate, table], axis=1)
