"""The mixtures as NumPyro programs.

The two enumerated programs are the textbook's, with a site for each row's components. `program`
has the same density as either, and leaves the sum over the components to the kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro import handlers

from ppl_models.core.parameters import sample_sites
from ppl_models.mixture.deep.layers import layers_of, paths_of
from ppl_models.mixture.distribution import BlockedMixture, MarginalNormal
from ppl_models.mixture.parameters import covariance_matrices
from ppl_models.mixture.prepared import MixtureData, PlainRows


def enumerated_program(data: MixtureData) -> None:
    """The Gaussian mixture. For each row,

    component    ~ Categorical(weights)
    observations ~ MultivariateNormal(loc[component], covariance[component])
    """
    rows, values = data.rows, sample_sites(data.parameters)
    weights, loc = values["weights"], jnp.asarray(values["loc"])
    covariance = jnp.asarray(covariance_matrices(values, data.structure))
    normal = MarginalNormal if rows.has_missing else dist.MultivariateNormal

    with numpyro.plate("row", len(rows.y)):
        component = numpyro.sample(
            "component", dist.Categorical(weights), infer={"enumerate": "parallel"}
        )
        numpyro.sample("observations", normal(loc[component], covariance[component]), obs=rows.y)
        if rows.labels is not None:
            numpyro.factor("labels", _agreement(component, rows.labels))

    if rows.weights is not None:
        numpyro.factor("repeats", _repeats(rows, jnp.log(weights), loc, covariance))


def deep_enumerated_program(data: MixtureData) -> None:
    """The deep Gaussian mixture. For each row, from a standard normal ``z`` in the deepest layer,

    k ~ Categorical(weights)
    z <- loc[k] + loadings[k] @ z + Normal(0, noise[k])

    in each layer, and the last ``z`` is observed. Given the components it is normal.
    """
    rows, layers = data.rows, layers_of(sample_sites(data.parameters), "deep")
    normal = MarginalNormal if rows.has_missing else dist.MultivariateNormal
    n_factors = layers[-1].loadings.shape[-1]

    with numpyro.plate("row", len(rows.y)):
        mean, covariance = jnp.zeros(n_factors), jnp.eye(n_factors)
        for number, layer in reversed(list(enumerate(layers, 1))):
            weights, loc, loadings, noise = map(jnp.asarray, layer)
            k = numpyro.sample(
                f"component_{number}", dist.Categorical(weights), infer={"enumerate": "parallel"}
            )
            mean = loc[k] + jnp.matvec(loadings[k], mean)
            covariance = loadings[k] @ covariance @ loadings[k].mT + jax.vmap(jnp.diag)(noise)[k]
        numpyro.sample("observations", normal(mean, covariance), obs=rows.y)
        if rows.labels is not None:
            numpyro.factor("labels", _agreement(k, rows.labels))

    if rows.weights is not None:
        paths = paths_of(layers)
        numpyro.factor("repeats", _repeats(rows, paths.log_weight, paths.mean, paths.covariance))


def program(data: MixtureData) -> None:
    """Either mixture, with its components summed out by the kernel."""
    layers = data.layers(sample_sites(data.parameters))
    with handlers.scale(scale=data.weight):
        for rows in data.groups:
            name = "incomplete_observations" if rows.has_missing else "observations"
            numpyro.sample(name, BlockedMixture(layers, rows), obs=rows.y)


def _agreement(component: Array | np.ndarray, labels: np.ndarray) -> Array:
    """Return log 1 where a row's label is this component or unknown (-1), and otherwise log 0."""
    return jnp.where((labels == component) | (labels < 0), 0.0, -jnp.inf)


def _repeats(
    rows: PlainRows,
    log_weight: Float[Array, " path"],
    mean: Float[Array, "path column"],
    covariance: Float[Array, "path column column"],
) -> Array:
    """Return the log-likelihood of each weighted row's further ``weight - 1`` copies.

    Scaling an enumerated site would temper each component's term, and not repeat their sum.
    """
    assert rows.weights is not None
    normals = MarginalNormal(mean[:, None], covariance[:, None])
    log_joint = log_weight[:, None] + normals.log_prob(rows.y)
    if rows.labels is not None:
        first_layer = np.arange(len(log_joint)) * rows.n_labels // len(log_joint)
        log_joint += _agreement(first_layer[:, None], rows.labels)
    return jax.nn.logsumexp(log_joint, 0) @ (rows.weights - 1)
