"""Subjects' random effects, from the standard normals and sds that a fit holds."""

from collections.abc import Mapping

import numpy as np

from ppl_models.core.parameters import Parameter, Values
from ppl_models.regression.predictor import Predictor


def subject_effects(
    predictor: Predictor, parameters: Mapping[str, Parameter], draws: Values
) -> Values:
    """What each subject adds to the coefficients at each draw, named like its `z`."""
    common = {predictor.sd, predictor.slope_sd, predictor.corr}
    by_subject = {
        name: value[:, None] if name in common else value for name, value in draws.items()
    }
    intercepts, slopes = predictor.effects(by_subject)
    if intercepts is not None and slopes is not None:
        # Like the intercept among the coefficients, a subject's is for covariates of zero.
        columns = predictor.slope_sds(parameters).columns
        intercepts = intercepts - slopes @ predictor.parameter(parameters).center[columns, 0]
    found = {predictor.z: intercepts, predictor.slope_z: slopes}
    return {name: np.asarray(found[name]) for name in predictor.effect_names}
