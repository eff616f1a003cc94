"""The topic models as NumPyro programs.

topics_k ~ Dirichlet(beta)          proportions_d ~ Dirichlet(alpha_d)
z_dn ~ Categorical(proportions_d)   word_dn ~ Categorical(topics[z_dn])
y_dj ~ family_j(coef_j . zbar_d), where zbar_d is the mean of the indicators of z_dn.

All documents share alpha, unless it is exp(prevalence_coef . terms_d).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.ops import segment_sum
from jaxtyping import Float, Int
from numpyro import handlers

from ppl_models.core.arrays import random_key
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Values, sample_sites
from ppl_models.topics.kernel.sums import moments
from ppl_models.topics.kernel.tiles import Tiles
from ppl_models.topics.prevalence import concentrations
from ppl_models.topics.responses import Groups, ResponseGroup, given_moments

MAX_ENUMERATED = 2_000_000


class Tokens(NamedTuple):
    """Every token of a corpus, as the number of its document and the number of its word."""

    document: Int[np.ndarray, " token"]
    word: Int[np.ndarray, " token"]


class TopicData(NamedTuple):
    """The programs' argument. ``y`` is zero wherever it is not ``observed``.

    `program` reads the counts as ``tiles``, and `enumerated_program` as ``tokens``, which only a
    small corpus lists.
    """

    parameters: Mapping[str, Any]
    tiles: Tiles
    y: Float[np.ndarray, "document response"]
    observed: Float[np.ndarray, "document response"]
    terms: Float[np.ndarray, "document term"]
    groups: Groups
    tokens: Tokens | None


def enumerated_program(data: TopicData) -> None:
    """The textbook model, with a discrete site for the topic of each token.

    A response depends on all of its document's topics at once, which no enumeration can sum over.
    So, as in `program`, it is drawn given the words, with zbar integrated out as a Gaussian.
    """
    if data.tokens is None:
        raise DataError(
            f"The enumerated program is limited to {MAX_ENUMERATED:,} tokens x topics. Use program."
        )
    parameters = sample_priors(data.parameters)
    alpha, topics = alpha_of(parameters, data), parameters["topics"]
    documents, owner = numpyro.plate("document", len(data.y)), data.tokens.document

    with documents:
        proportions = numpyro.sample("proportions", dist.Dirichlet(alpha))

    with numpyro.plate("token", len(owner)):
        topic = numpyro.sample(
            "topic", dist.Categorical(proportions[owner]), infer={"enumerate": "parallel"}
        )
        words = numpyro.sample("words", dist.Categorical(topics[topic]), obs=data.tokens.word)

    if "coef" in parameters:
        joint = proportions[owner] * topics.T[words]
        mean, covariance = prediction_moments(parameters["coef"], joint, owner, len(data.y))
        with documents:
            for group in data.groups:
                observe(group, parameters, mean, covariance, data)


def alpha_of(values: Values, data: TopicData) -> Float[Array, "*document topic"]:
    """The concentrations of the documents' proportions."""
    return (
        values["alpha"]
        if "alpha" in values
        else concentrations(values, data.parameters, data.terms)
    )


def observe(
    group: ResponseGroup,
    values: Values,
    mean: Float[Array, "document column"],
    covariance: Float[Array, "document column column"],
    data: TopicData,
) -> None:
    """Observe responses of one family, given the moments of every predictor."""
    observed, y = group.of_responses(data.observed), group.outcomes(data.y)
    if group.family == "normal":
        own = np.ravel(group.columns)
        covariance = covariance[:, own[:, None], own] + jnp.diag(values["sigma"] ** 2)
        numpyro.sample("responses", masked_normal(mean[:, own], covariance, observed), obs=y)
        return
    variance = group.of_columns(jnp.einsum("dcc->dc", covariance))
    each = group.distribution(group.of_columns(mean), variance, group.auxiliary(values))
    name = f"{group.family}_responses_{group.responses[0]}"
    numpyro.sample(name, each.mask(observed > 0).to_event(1), obs=y)


def prediction_moments(
    coef: Float[Array, "topic response"],
    joint: Float[Array, "token topic"],
    owner: Int[np.ndarray, " token"],
    n_documents: int,
) -> tuple[Float[Array, "document response"], Float[Array, "document response response"]]:
    """Return the mean and covariance of coef . zbar for each document, given its words.

    ``joint`` is p(topic, word) for each token, and ``owner`` is the token's document.
    """
    posterior = joint / joint.sum(1, keepdims=True)
    mean = posterior @ coef
    deviation = coef - mean[:, None]
    covariance = jnp.einsum("tk,tki,tkj->tij", posterior, deviation, deviation)
    length = jnp.bincount(owner, length=n_documents)[owner]
    return (
        segment_sum(mean / length[:, None], owner, n_documents),
        segment_sum(covariance / length[:, None, None] ** 2, owner, n_documents),
    )


def masked_normal(
    mean: Float[Array, "document response"],
    covariance: Float[Array, "document response response"],
    observed: Float[np.ndarray, "document response"],
) -> dist.MultivariateNormal:
    """Return the Gaussian of the ``observed`` entries. The others have a density of 1 at zero."""
    both = observed[:, :, None] * observed[:, None] > 0
    unit_density = jnp.eye(mean.shape[1]) / (2 * jnp.pi)
    return dist.MultivariateNormal(mean * observed, jnp.where(both, covariance, unit_density))


def program(data: TopicData) -> None:
    """The same model, with the topic of every token summed out by the sparse kernel."""
    parameters = sample_priors(data.parameters)
    with numpyro.plate("document", len(data.y)):
        proportions = numpyro.sample("proportions", dist.Dirichlet(alpha_of(parameters, data)))
    words, responses = log_likelihoods(parameters, proportions, data)
    numpyro.factor("words", words.sum())
    if "coef" in parameters:
        numpyro.factor("responses", responses.sum())


def conditional_priors(parameters: Mapping[str, Any], values: Values) -> dict[str, Any]:
    """The parameters, with the topics' prior at the given beta."""
    if not parameters.keys() >= {"topics", "beta"}:
        return dict(parameters)
    return {**parameters, "topics": parameters["topics"].given(values["beta"])}


def sample_priors(parameters: Mapping[str, Parameter]) -> Values:
    """Sample the other parameters, and then the topics given beta."""
    values = sample_sites({name: p for name, p in parameters.items() if name != "topics"})
    return values | sample_sites({"topics": conditional_priors(parameters, values)["topics"]})


def draw_prior(seed: Array, parameters: Mapping[str, Parameter]) -> Values:
    return handlers.seed(sample_priors, random_key(seed))(parameters)


def log_likelihoods(values: Values, proportions: Array, data: TopicData) -> tuple[Array, Array]:
    """Per document, log p(words) and log p(responses | words), given its proportions.

    The first is exact. The second takes zbar to be Gaussian, with its exact mean and covariance.
    """
    n_topics = proportions.shape[1]
    if not data.groups:
        alone = moments(proportions, values["topics"].T, np.zeros((n_topics, 0)), data.tiles)
        return alone.log_likelihood, jnp.zeros(len(proportions))
    # zbar sums to 1, so a shift can move from the coefficients to y. Large means would cancel.
    shift = data.parameters["coef"].origin[0]
    coef = values["coef"] - shift
    n_columns = coef.shape[1]
    narrow = n_columns < n_topics
    basis, loadings = (coef, jnp.eye(n_columns)) if narrow else (jnp.eye(n_topics), coef)
    words, counts, products = moments(proportions, values["topics"].T, basis, data.tiles)
    lengths = jnp.maximum(data.tiles.lengths, 1)[:, None]
    squares = jnp.tensordot(counts, basis[:, :, None] * basis[:, None], 1)
    projected = counts @ basis / lengths, (squares - products) / lengths[..., None] ** 2
    return words, given_moments(
        data.groups, values, projected, loadings, shift, data.y, data.observed
    )
