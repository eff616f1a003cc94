"""Subjects' random effects, labelled."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models.regression.predictor import Predictor
from ppl_models.results.queries import FitQueries

if TYPE_CHECKING:
    import xarray as xr


def random_effects(fit: FitQueries[Any], predictors: Iterable[Predictor]) -> "xr.Dataset":
    """What each subject adds to each coefficient: the estimate, or the posterior mean."""
    import xarray as xr

    sample, params, found = fit._sample(None), fit.params, {}
    for each in predictors:
        # The axis of the subjects comes before the predictor's own, and the draws before that.
        shared = {each.sd, each.slope_sd, each.corr}
        draws = {
            name: value[:, None] if name in shared else value for name, value in sample.items()
        }
        intercepts, slopes = each.effects(draws)
        if slopes is not None:
            found[f"{each.stem}_slope"] = params[each.slope_z].copy(data=slopes.mean(0))
        if intercepts is not None:
            if slopes is not None:
                # Like the intercept among the coefficients, it is for covariates of zero.
                parameters = fit.problem.parameters
                centers = each.parameter(parameters).center[each.slope_sds(parameters).columns, 0]
                intercepts = intercepts - np.asarray(slopes) @ centers
            found[each.stem] = params[each.z].copy(data=intercepts.mean(0))
    return xr.Dataset(dict(sorted(found.items())))
