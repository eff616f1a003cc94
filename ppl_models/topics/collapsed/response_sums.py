"""The responses' two parts in a sweep: their pull on the tokens, and the regression's sums."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.topics.responses import LOGIT_FAMILIES, Groups, ResponseGroup

type ByResponse = Float[Array, "document response"]


class ResponseInputs(NamedTuple):
    """The predictors are ``origin + unit * coef . zbar``.

    ``weights`` multiply the responses' pull on the tokens while they steer the topics.
    """

    coef: Float[Numbers, "topic column"]
    origin: Float[Numbers, " column"]
    unit: Float[Numbers, " column"]
    auxiliary: Values
    weights: Float[Numbers, " column"]


class Zbar(NamedTuple):
    """The mean of zbar. The variance of coef . zbar is sum_k variances_k (coef_k - mean)^2."""

    mean: Float[Array, "document topic"]
    variances: Float[Array, "document topic"]

    def moments(self, coef: Float[Array, "topic column"]) -> tuple[Array, Array]:
        mean = self.mean @ coef
        squares = self.variances @ coef**2 - 2 * mean * (self.variances @ coef)
        return mean, jnp.maximum(squares + self.variances.sum(1, keepdims=True) * mean**2, 0)


class GroupSums(NamedTuple):
    """For each response of a group, a quadratic model pull . x - x' curvature x / 2.

    x is its coefficients, predictor by predictor, and then any widths of its levels. In sigma, a
    normal response's log-likelihood is like that of ``count`` residuals with squares ``errors``.
    """

    log_likelihood: Float[Numbers, ""]
    pull: Float[Numbers, "response x"]
    curvature: Float[Numbers, "response x x"]
    count: Float[Numbers, " response"]
    errors: Float[Numbers, " response"]


def _derivatives(
    log_density: Callable[[Array], Array], point: Float[Array, "document response entry"]
) -> tuple[Array, Float[Array, "entry document response entry"]]:
    """The gradient and the negative Hessian of each document's and response's own term."""
    gradient, along = jax.linearize(jax.grad(lambda x: log_density(x).sum()), point)
    units = jnp.eye(point.shape[-1])
    return gradient, -jax.vmap(lambda unit: along(jnp.broadcast_to(unit, point.shape)))(units)


def pulls_and_tilt(
    groups: Groups,
    inputs: ResponseInputs,
    y: ByResponse,
    observed: ByResponse,
    pulls: Float[Array, "document column"],
    zbar: Float[Array, "document topic"],
    proportions: Float[Array, "document topic"],
    lengths: Float[Array, "document 1"],
) -> tuple[Array, Float[Array, "document topic"]]:
    """Return the next pulls, and the log factor by which they favour each topic.

    All of a document's tokens respond to its residual at once and would overshoot, so the step
    is divided by a bound on how far they can move the prediction.
    """
    coef, fitted = inputs.coef, zbar @ inputs.coef

    def slopes(group: ResponseGroup) -> Array:
        origin, unit = group.of_columns(inputs.origin), group.of_columns(inputs.unit)
        given = group.auxiliary(inputs.auxiliary), y, observed
        gradient, curvatures = _derivatives(
            lambda x: group.log_density(origin + unit * x, None, *given), group.of_columns(fitted)
        )
        curvature = jnp.maximum(jnp.einsum("idri->dri", curvatures), 0)
        return jnp.stack([gradient, curvature]).reshape(2, len(y), -1)

    order = np.argsort(np.concatenate([np.ravel(group.columns) for group in groups]))
    wanted, precision = jnp.concatenate(list(map(slopes, groups)), 2)[..., order] * inputs.weights
    reach = (proportions @ coef**2 - (proportions @ coef) ** 2) * precision / lengths
    pulls += (wanted - pulls) / (1 + jnp.abs(reach.sum(1, keepdims=True)))
    # A token's own share of the prediction, which makes the tilt exact in a one-token document.
    own = (fitted * precision) @ coef.T - precision @ coef.T**2 / 2
    tilt = (pulls @ coef.T + own / lengths) / lengths
    return pulls, jnp.maximum(tilt - tilt.max(1, keepdims=True), -15)


def step_sizes(
    groups: Groups,
    inputs: ResponseInputs,
    observed: ByResponse,
    lengths: Float[Array, "document 1"],
) -> Float[Array, "document 1"]:
    """Return the share of its update that each document's counts may take.

    A logit's log-likelihood is flat on either side of a bend, where its curvature reaches 1/4. If
    one token can carry the predictor across the bend, whole steps jump back and forth for ever.
    """
    steepness = jnp.zeros(len(observed))
    for group in (group for group in groups if group.family in LOGIT_FAMILIES):
        ranges = group.of_columns(jnp.ptp(inputs.coef, axis=0) * inputs.unit)
        steepness += group.of_responses(observed) @ (ranges**2).sum(1) / 4
    # The variance of a token's contribution is at most a quarter of the squared range.
    return 1 / jnp.maximum(steepness[:, None] / (4 * lengths), 1)


def _curvature(
    curvatures: Float[Array, "entry document response entry"], zbar: Array, n_predictors: int
) -> Float[Array, "response x x"]:
    """Carry a Hessian in the predictors and the widths over to the coefficients and the widths."""

    def in_x(by_entry: Float[Array, "document entry"]) -> Float[Array, "document x"]:
        by_coef = by_entry[:, :n_predictors, None] * zbar[:, None]
        return jnp.concatenate([by_coef.reshape(len(zbar), -1), by_entry[:, n_predictors:]], 1)

    def of_response(own: Float[Array, "entry document entry"]) -> Array:
        rows = lax.map(lambda row: zbar.T @ in_x(row), own[:n_predictors])
        widths = jax.vmap(lambda row: in_x(row).sum(0))(own[n_predictors:])
        return jnp.concatenate([rows.reshape(-1, rows.shape[-1]), widths])

    return lax.map(of_response, jnp.moveaxis(curvatures, 2, 0))


def _of_group(
    group: ResponseGroup,
    inputs: ResponseInputs,
    y: ByResponse,
    observed: ByResponse,
    zbar: Zbar,
    exact_moment: bool,
) -> GroupSums:
    origin, unit = group.of_columns(inputs.origin), group.of_columns(inputs.unit)
    coef, auxiliary = group.of_columns(inputs.coef), group.auxiliary(inputs.auxiliary)
    n_responses, n_predictors = origin.shape
    widths = auxiliary if group.family == "ordered_logistic" else auxiliary[:, :0]

    def moments(coef: Array) -> tuple[Array, Array]:
        mean, variance = zbar.moments(coef.reshape(len(coef), -1))
        return mean.reshape(-1, *unit.shape), variance.reshape(-1, *unit.shape) * unit**2

    def log_density(point: Array, variance: Array) -> Array:
        own = point[..., n_predictors:] if widths.size else auxiliary
        mean = origin + unit * point[..., :n_predictors]
        return group.log_density(mean, variance if exact_moment else None, own, y, observed)

    (mean, variance), pull_back = jax.vjp(moments, coef)
    point = jnp.concatenate([mean, jnp.broadcast_to(widths, (len(y), *widths.shape))], 2)
    gradient, curvatures = _derivatives(lambda point: log_density(point, variance), point)
    # Larger logits are also less certain, which limits them. Other families learn from the mean.
    by_variance = jnp.zeros_like(variance)
    if group.family in LOGIT_FAMILIES:
        by_variance = jax.grad(lambda variance: log_density(point, variance).sum())(variance)
    (by_coef,) = pull_back((gradient[..., :n_predictors], by_variance))

    def as_x(by_coef: Array, by_width: Array) -> Array:
        return jnp.concatenate([jnp.moveaxis(by_coef, 0, 2).reshape(n_responses, -1), by_width], 1)

    curvature = _curvature(curvatures, zbar.mean, n_predictors)
    pull = as_x(by_coef, gradient[..., n_predictors:].sum(0))
    pull += (curvature * as_x(coef, widths)[:, None]).sum(2)
    total, count = log_density(point, variance).sum(), jnp.zeros(n_responses)
    if group.family != "normal":
        return GroupSums(total, pull, curvature, count, count)
    seen, noise = group.of_responses(observed), auxiliary[:, 0] ** 2
    share = seen * noise / (noise + variance[..., 0])
    residuals = group.of_responses(y) - (origin + unit * mean)[..., 0]
    errors = ((share * residuals) ** 2 - noise * share * (1 - share)).sum(0)
    total += seen.sum(0) @ jnp.log(unit[:, 0])
    return GroupSums(total, pull, curvature, (share**2).sum(0), errors)


def of_groups(
    groups: Groups,
    inputs: ResponseInputs,
    y: ByResponse,
    observed: ByResponse,
    zbar: Zbar,
    exact_moment: bool,
) -> tuple[GroupSums, ...]:
    """The sums for a Newton step on the log-probability of the responses given ``zbar``."""
    zbar = Zbar(*(part.astype(float) for part in zbar))
    return tuple(_of_group(group, inputs, y, observed, zbar, exact_moment) for group in groups)
