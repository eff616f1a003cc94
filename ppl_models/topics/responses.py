"""The distribution of a document's responses, from the mean and variance of their predictors.

A response's predictor is coef . zbar, on the scale of its family's link. Given the words, zbar is
uncertain, and each family has a closed form that takes the predictor's variance v into account:

    normal                      the variance is sigma^2 + v
    poisson                     a negative binomial with the moments of the Poisson-lognormal
    the three logit families    the logits are divided by sqrt(1 + pi v / 8)
"""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, bucket
from ppl_models.core.parameters import Values
from ppl_models.execution.runtime import compiled
from ppl_models.observations.table import FAMILIES
from ppl_models.topics.kernel.sums import response_log_likelihood
from ppl_models.topics.kernel.tiles import padded

LOGIT_FAMILIES = ("bernoulli", "categorical", "ordered_logistic")
RESPONSE_FAMILIES = ("normal", *LOGIT_FAMILIES, "poisson")
# The parameter that a family has besides its coefficients.
AUXILIARY = {"normal": "sigma", "ordered_logistic": "level_width"}
# Beyond this logit a probability would round to 1.
_LARGEST = 30.0

type Predictors = Float[Numbers, "document response predictor"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class ResponseGroup:
    """Responses of one family and one number of levels, which are computed side by side.

    ``responses`` are their columns of y. For each of them, ``columns`` lists its columns of
    ``coef``, and ``entries`` its entries of the family's `AUXILIARY` parameter.
    """

    family: str
    responses: tuple[int, ...]
    columns: tuple[tuple[int, ...], ...]
    entries: tuple[tuple[int, ...], ...]

    def of_columns(self, table: Float[Numbers, "*row column"]) -> Numbers:
        return table[..., np.array(self.columns)]

    def of_responses(self, table: Float[Numbers, "*row response"]) -> Numbers:
        return table[..., np.array(self.responses)]

    def auxiliary(self, values: Mapping[str, Numbers]) -> Float[Numbers, "response entry"]:
        if not self.entries[0]:
            return np.zeros((len(self.responses), 0))
        return values[AUXILIARY[self.family]][np.array(self.entries)]

    def distribution(
        self, mean: Predictors, variance: Predictors | None, auxiliary: Numbers
    ) -> dist.Distribution:
        """Of ``[document, response]``. Without a ``variance`` the predictors are known."""
        spread = 0.0 if variance is None else variance.mean(-1)
        if self.family == "normal":
            scale = jnp.sqrt(auxiliary[..., 0] ** 2 + spread)
            return FAMILIES["normal"].distribution({"loc": mean[..., 0], "scale": scale})
        if self.family == "poisson":
            rate = jnp.exp(jnp.clip(mean[..., 0] + spread / 2, -_LARGEST, _LARGEST))
            if variance is None:
                return FAMILIES["poisson"].distribution({"rate": rate})
            concentration = 1 / jnp.expm1(jnp.clip(spread, 1e-6, _LARGEST))
            arguments = {"mean": rate, "concentration": concentration}
            return FAMILIES["negative_binomial"].distribution(arguments)
        shrink = jnp.asarray(1 + np.pi * spread / 8)[..., None] ** -0.5
        logits = jnp.clip(shrink * mean, -_LARGEST, _LARGEST)
        if self.family == "bernoulli":
            return FAMILIES["bernoulli"].distribution({"probs": jax.nn.sigmoid(logits[..., 0])})
        if self.family == "categorical":
            probs = jax.nn.softmax(_after_zero(logits))
            return FAMILIES["categorical"].distribution({"probs": probs})
        cutpoints = shrink * jnp.cumsum(_after_zero(auxiliary), -1)
        arguments = {"predictor": logits[..., 0], "cutpoints": cutpoints}
        return FAMILIES["ordered_logistic"].distribution(arguments)

    def outcomes(self, y: Float[Numbers, "document response"]) -> Numbers:
        """The group's columns of ``y``, as values of its distribution."""
        return self.of_responses(y).astype(int if self.family in LOGIT_FAMILIES else float)

    def log_density(
        self,
        mean: Predictors,
        variance: Predictors | None,
        auxiliary: Numbers,
        y: Float[Numbers, "document response"],
        observed: Float[Numbers, "document response"],
    ) -> Float[Array, "document response"]:
        """Zero where a response is not ``observed``. ``y`` holds every group's responses."""
        found = self.distribution(mean, variance, auxiliary).log_prob(self.outcomes(y))
        return jnp.where(self.of_responses(observed) > 0, found, 0)

    def log_ratio(
        self,
        means: Float[Array, "2 column"],
        auxiliary: Numbers,
        y: Float[Numbers, "1 response"],
        observed: Float[Numbers, "1 response"],
    ) -> Array:
        """One document's log density at the first of two known predictors, less the second's."""
        own = self.of_columns(means)
        if self.family == "poisson":
            # The log factorial cancels, and would cost ten times as much as the rest.
            logs = jnp.clip(own[..., 0], -_LARGEST, _LARGEST)
            both = self.of_responses(observed) * (self.of_responses(y) * logs - jnp.exp(logs))
        else:
            both = self.log_density(own, None, auxiliary, y, observed)
        return (both[0] - both[1]).sum()


type Groups = tuple[ResponseGroup, ...]


def largest_log_ratio(groups: Groups, coef: Float[Array, "topic column"]) -> Numbers:
    """Bound the change in log p(responses) when zbar moves by one, from a topic to another.

    A logit family's slope in each predictor is at most 1. The other families' has no bound.
    """
    is_bounded = all(group.family in LOGIT_FAMILIES for group in groups)
    return jnp.ptp(coef, 0).sum() if is_bounded else np.inf


def _after_zero(values: Numbers) -> Array:
    """Put first the reference category's logit, or the first cutpoint, both of which are zero."""
    return jnp.concatenate([jnp.zeros((*values.shape[:-1], 1)), values], -1)


def given_zbar(
    groups: Groups,
    values: Values,
    zbar: Float[Numbers, "document topic"],
    y: Float[Numbers, "document response"],
    observed: Float[Numbers, "document response"],
) -> Float[Array, " document"]:
    """log p(responses | zbar), exactly."""
    # zbar sums to 1, so a shift can be taken out of the coefficients. Large means would cancel.
    shift = values["coef"].mean(0)
    mean = shift + zbar @ (values["coef"] - shift)
    terms = (
        g.log_density(g.of_columns(mean), None, g.auxiliary(values), y, observed) for g in groups
    )
    return jnp.concatenate(list(terms), 1).sum(1)


def given_moments(
    groups: Groups,
    values: Values,
    moments: tuple[Float[Array, "document basis"], Float[Array, "document basis basis"]],
    loadings: Float[Array, "basis column"],
    shift: Float[Numbers, " column"],
    y: Float[Numbers, "document response"],
    observed: Float[Numbers, "document response"],
) -> Float[Array, " document"]:
    """log p(responses) when the predictors are shift + loadings' x, for x with these ``moments``.

    The normal responses are taken jointly, and each of the others by itself.
    """
    (mean, covariance), total = moments, jnp.zeros(len(y))
    for group in groups:
        own, auxiliary = group.of_columns(loadings), group.auxiliary(values)
        if group.family == "normal":
            centred = group.of_responses(y) - group.of_columns(shift)[:, 0]
            total += response_log_likelihood(
                *moments, own[..., 0], auxiliary[:, 0] ** 2, centred, group.of_responses(observed)
            )
        else:
            centre = group.of_columns(shift) + jnp.tensordot(mean, own, 1)
            variance = jnp.maximum((jnp.tensordot(covariance, own, 1) * own).sum(1), 0)
            total += group.log_density(centre, variance, auxiliary, y, observed).sum(1)
    return total


@compiled
def _expected(group: ResponseGroup, mean: Array, variance: Array | None, auxiliary: Array) -> Array:
    member = group.distribution(mean, variance, auxiliary)
    has_levels = group.family in ("categorical", "ordered_logistic")
    return member.probs if has_levels else member.mean[..., None]


def expected(
    group: ResponseGroup,
    values: Values,
    mean: Float[np.ndarray, "document column"],
    variance: Float[np.ndarray, "document column"] | None = None,
) -> Float[np.ndarray, "document response outcome"]:
    """Each response's mean, or for one that has levels the probability of each."""
    if group.family == "normal":
        return group.of_columns(mean)
    moments = jax.tree.map(
        lambda table: padded(group.of_columns(table), bucket(len(mean), 256)), (mean, variance)
    )
    return _expected(group, *moments, group.auxiliary(values))[: len(mean)]


def draw_responses(
    groups: Groups,
    values: Values,
    zbar: Float[np.ndarray, "document topic"],
    rng: np.random.Generator,
) -> Float[np.ndarray, "document response"]:
    """Numbers, or the positions of levels."""
    y = np.zeros((len(zbar), sum(len(group.responses) for group in groups)))
    for group in groups:
        means = expected(group, values, zbar @ values["coef"])
        if group.family == "normal":
            drawn = rng.normal(means[..., 0], group.auxiliary(values)[:, 0])
        elif group.family == "poisson":
            drawn = rng.poisson(means[..., 0])
        else:
            probs = np.dstack([1 - means, means]) if group.family == "bernoulli" else means
            drawn = (probs.cumsum(-1)[..., :-1] < rng.random((*probs.shape[:2], 1))).sum(-1)
        y[:, group.responses] = drawn
    return y
