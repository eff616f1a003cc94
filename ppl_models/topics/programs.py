"""The topic models as NumPyro programs.

topics_k ~ Dirichlet(beta)          proportions_d ~ Dirichlet(alpha)
z_dn ~ Categorical(proportions_d)   word_dn ~ Categorical(topics[z_dn])
y_dj ~ Normal(coef_j . zbar_d, sigma_j), where zbar_d is the mean of the indicators of z_dn.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, Int
from numpyro import handlers

from ppl_models.core.arrays import random_key
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Values, sample_sites
from ppl_models.topics import kernel

MAX_ENUMERATED = 2_000_000


class Prepared(NamedTuple):
    """``y`` is zero wherever it is not ``observed``. Only a small corpus lists its ``tokens``."""

    parameters: Mapping[str, Any]
    tiles: kernel.Tiles
    y: Float[np.ndarray, "document response"]
    observed: Float[Any, "document response"]
    tokens: Int[np.ndarray, "2 token"] | None


def conditional_priors(parameters: Mapping[str, Any], values: Values) -> dict[str, Parameter]:
    """The parameters, with the topics' prior at the given beta."""
    if "beta" not in parameters:
        return dict(parameters)
    return {**parameters, "topics": parameters["topics"].given(values["beta"])}


def _prior(parameters: Mapping[str, Parameter]) -> Values:
    values = sample_sites({name: p for name, p in parameters.items() if name != "topics"})
    return values | sample_sites({"topics": conditional_priors(parameters, values)["topics"]})


def draw_prior(seed: Array, parameters: Mapping[str, Parameter]) -> Values:
    return handlers.seed(_prior, random_key(seed))(parameters)


def _proportions(values: Values, data: Prepared) -> Float[Array, "document topic"]:
    with numpyro.plate("document", len(data.y)):
        return numpyro.sample("proportions", dist.Dirichlet(values["alpha"]))


def log_likelihoods(values: Values, proportions: Array, data: Prepared) -> tuple[Array, Array]:
    """Per document, log p(words) and log p(responses | words), given its proportions.

    The first is exact. The second takes zbar to be Gaussian, with its exact mean and covariance.
    """
    n_topics, n_responses = len(values["alpha"]), data.y.shape[1]
    if not n_responses:
        alone = kernel.moments(proportions, values["topics"].T, np.zeros((n_topics, 0)), data.tiles)
        return alone.log_likelihood, jnp.zeros(len(proportions))
    # zbar sums to 1, so a shift can move from the coefficients to y. Large means would cancel.
    shift = data.parameters["coef"].origin[0]
    coef = values["coef"] - shift
    narrow = n_responses < n_topics
    basis, loadings = (coef, jnp.eye(n_responses)) if narrow else (jnp.eye(n_topics), coef)
    words, counts, products = kernel.moments(proportions, values["topics"].T, basis, data.tiles)
    lengths = jnp.maximum(data.tiles.lengths, 1)[:, None]
    squares = jnp.tensordot(counts, basis[:, :, None] * basis[:, None], 1)
    return words, kernel.response_log_likelihood(
        counts @ basis / lengths,
        (squares - products) / lengths[..., None] ** 2,
        loadings,
        values["sigma"] ** 2,
        data.y - shift,
        data.observed,
    )


def program(data: Prepared) -> None:
    """The model, with the topic of every token summed out by the sparse kernel."""
    values = _prior(data.parameters)
    words, responses = log_likelihoods(values, _proportions(values, data), data)
    numpyro.factor("words", words.sum())
    if data.y.shape[1]:
        numpyro.factor("responses", responses.sum())


def enumerated_program(data: Prepared) -> None:
    """The textbook form, with a discrete site per token; responses enter as in `program`."""
    if data.tokens is None:
        raise DataError(
            f"The enumerated program is limited to {MAX_ENUMERATED:,} tokens x topics. Use program."
        )
    values = _prior(data.parameters)
    proportions = _proportions(values, data)
    documents, words = data.tokens
    with numpyro.plate("token", len(words)):
        topic = numpyro.sample(
            "topic", dist.Categorical(proportions[documents]), infer={"enumerate": "parallel"}
        )
        numpyro.sample("words", dist.Categorical(values["topics"][topic]), obs=words)
    if data.y.shape[1]:
        numpyro.factor("responses", log_likelihoods(values, proportions, data)[1].sum())
