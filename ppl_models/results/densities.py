"""The log-likelihood and the log priors of a program at each of many draws."""

from collections.abc import Mapping

import numpy as np
from jax import Array
from numpyro import handlers

from ppl_models.core.parameters import Parameter, Values, conditioned
from ppl_models.execution.mapping import over_draws
from ppl_models.inference.target import Program, ProgramData, site_log_prob


def _log_likelihood(values: Values, program: Program, data: ProgramData) -> Array:
    sites = handlers.trace(handlers.substitute(program, values)).get_trace(data).values()
    return sum(
        site_log_prob(site).sum()
        for site in sites
        if site["type"] == "sample" and site["is_observed"]
    )  # type: ignore[return-value]


def log_priors_at(values: Values, parameters: Mapping[str, Parameter]) -> Values:
    """The log prior density of each parameter that is not wholly fixed."""
    each = conditioned(parameters, values).items()
    return {name: p.full_log_prior(values[name]) + 0.0 for name, p in each if p.size}


def log_likelihoods(program: Program, data: ProgramData, draws: Values) -> np.ndarray:
    """The total log density of the program's observed sites at each draw."""
    return over_draws(_log_likelihood, draws, data, static=(program,))


def log_priors(parameters: Mapping[str, Parameter], draws: Values) -> Values:
    """`log_priors_at` each draw."""
    return over_draws(log_priors_at, draws, dict(parameters))
