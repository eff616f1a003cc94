"""A topic model's parameters: their axes, and their priors scaled to the responses."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from ppl_models.core.errors import DataError, listed
from ppl_models.core.parameters import Choices, Elementwise, Layout, Simplex
from ppl_models.core.parameters.priors import ShiftedGamma
from ppl_models.topics.corpus.responses import Responses
from ppl_models.topics.parameters import PooledCoefficients, SmoothedTopics
from ppl_models.topics.prevalence import Prevalence
from ppl_models.topics.responses import AUXILIARY
from ppl_models.topics.specification import SupervisedSpecification, TopicSpecification

# The least floor of sigma, as a share of the smallest step between a response's values.
_ROUNDING = 0.1
_POSITIVE = (0.0, np.inf)


def layout_of(
    model: TopicSpecification[Any],
    words: pd.Index,
    responses: Responses | None,
    prevalence: Prevalence | None,
) -> Layout:
    """Name the axes of each parameter that the model has with these responses and covariates."""
    shapes = {"topics": ("topic", "word"), "alpha": ("topic",), "beta": ()}
    coords: dict[str, tuple[Hashable, ...]] = {
        "topic": tuple(range(model.n_topics)),
        "word": tuple(words.tolist()),
    }
    if model.predictor and prevalence:
        shapes |= model.predictor.parameter_dims()
        coords |= model.predictor.coords(prevalence.design, ())
    if responses:
        shapes["coef"], coords["response"] = ("topic", "response"), responses.columns
        for name, dim in (("sigma", "normal_response"), ("level_width", "level")):
            if entries := responses.entries(name):
                dim = "response" if entries == responses.columns else dim
                shapes[name], coords[dim] = (dim,), entries
    elif model.supervised:
        raise DataError("A supervised model needs responses: pass y=, or known coef and sigma.")
    given = {*model.fixed, *(model.priors if isinstance(model.priors, Mapping) else ())}
    if lacking := given & set(AUXILIARY.values()) - shapes.keys():
        raise DataError(
            f"None of these responses has {listed(sorted(lacking))}. Choose their families "
            "with family=, or take it out of priors= and fixed=."
        )
    return Layout({name: shapes[name] for name in model.parameter_names if name in shapes}, coords)


def parameters_of(
    model: TopicSpecification[Any],
    layout: Layout,
    responses: Responses | None,
    prevalence: Prevalence | None,
) -> dict[str, Any]:
    """Build each parameter of the ``layout``, with its prior and its fixed entries."""
    choices = Choices(model.priors, model.all_fixed, layout)
    prior, fixed = choices.prior("topics"), choices.fixed_entries("topics")
    smoothed = "beta" in layout.dims
    parameters: dict[str, Any] = {
        "topics": SmoothedTopics.of("topics", fixed)
        if smoothed
        else Simplex.build("topics", prior, fixed)
    }

    def build(name: str, weak: dist.Distribution | None, **options: Any) -> Elementwise:
        return Elementwise.build(
            name, choices.prior(name), choices.fixed_entries(name), weak, **options
        )

    if model.predictor and prevalence:
        parameters |= prevalence.parameters(model.predictor, choices)
    for name in ("alpha", "beta"):
        if name in layout.dims:
            weak = dist.Exponential(1.0, validate_args=False)
            parameters[name] = build(name, weak, domain=_POSITIVE)
    if responses and isinstance(model, SupervisedSpecification):
        mean, sd = responses.mean, responses.sd
        origin, unit = (mean, sd) if model.standardize else (0.0, 1.0)
        coef = build("coef", None, center=origin, spread=unit)
        pooled = choices.prior("coef") == "weak"
        parameters["coef"] = PooledCoefficients.of(coef, *model.pooling) if pooled else coef
    if responses and "sigma" in layout.dims:
        # Topics can match a few repeated values exactly, a spike of the likelihood.
        sd = responses.normal_sd
        floor = np.maximum(1e-3 * sd, _ROUNDING * responses.step)
        if choices.prior("sigma") == "weak":
            floor = np.maximum(floor, responses.least_sd)
        parameters["sigma"] = build(
            "sigma", ShiftedGamma(floor, sd), spread=sd, domain=_POSITIVE, floor=floor
        )
    if "level_width" in layout.dims:
        weak = dist.Gamma(2.0, 1.0, validate_args=False)
        parameters["level_width"] = build("level_width", weak, domain=_POSITIVE)
    return parameters
