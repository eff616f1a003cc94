"""Read the sites of a user's program at given values. Each function here can be compiled."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_median

from ppl_models.core.arrays import random_key
from ppl_models.core.parameters import Values
from ppl_models.inference.target import Density, site_log_prob
from ppl_models.results.replicates import replicate

# NumPyro's trace: a message for each site, by name.
type Sites = dict[str, dict[str, Any]]
# The event shape of `numpyro.factor`'s distribution, and of anything that wraps it.
_NO_VALUE = (0,)


def latent(sites: Sites) -> Sites:
    """The random variables that are not observed."""
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def reported(sites: Sites) -> Sites:
    """The latent and the deterministic sites, which make up a fit's parameters."""
    unobserved = latent(sites)
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "deterministic" or name in unobserved
    }


def scored(sites: Sites) -> Sites:
    """The terms of the likelihood: observations, and factors."""
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and site["is_observed"]
    }


def observed(sites: Sites) -> Sites:
    """The terms of the likelihood that hold data, which a factor does not, even under a plate."""
    return {
        name: site for name, site in scored(sites).items() if site["fn"].event_shape != _NO_VALUE
    }


def _trace(values: Values, density: Density) -> Sites:
    given = {name: values[name] for name, _ in density.sites}
    return handlers.trace(handlers.substitute(density.program, given)).get_trace(None)


def _vector(sites: Sites) -> Array:
    return jnp.concatenate(
        [
            jnp.ravel(biject_to(site["fn"].support).inv(site["value"]))
            for site in latent(sites).values()
        ]
    )


def constrain(z: Array, density: Density) -> Values:
    """The reported sites' values at an unconstrained vector."""
    return {name: site["value"] for name, site in reported(density.trace(z, None)[0]).items()}


def unconstrain(values: Values, density: Density) -> Array:
    """The unconstrained vector of the latent sites' values."""
    return _vector(_trace(values, density))


def typical(seed: Array, density: Density) -> Array:
    """The vector at the median of three prior draws: varied, yet rarely from a heavy tail."""
    seeded = handlers.seed(density.program, random_key(seed))
    program = handlers.substitute(seeded, substitute_fn=init_to_median(num_samples=3))
    return _vector(handlers.trace(program).get_trace(None))


def log_priors(values: Values, density: Density) -> Values:
    """The log density of each latent site."""
    return {
        name: site_log_prob(site).sum() for name, site in latent(_trace(values, density)).items()
    }


def pointwise(values: Values, density: Density) -> Values:
    """The log-likelihood of each batch element of each scored site."""
    return {name: site_log_prob(site) for name, site in scored(_trace(values, density)).items()}


def replicates(draw: tuple[Values, Array], density: Density) -> Values:
    """A replicate of each observed site, from the latent sites' values and a seed."""
    values, seed = draw
    sites = observed(_trace(values, density))
    keys = jax.random.split(random_key(seed), len(sites))
    return {
        name: replicate(site["fn"], site["value"], key)
        for (name, site), key in zip(sites.items(), keys, strict=True)
    }
