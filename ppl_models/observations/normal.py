"""The normal family's M-step: weighted means, or weighted least squares under a formula."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.layouts import turned
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Parameter, Values, nearest
from ppl_models.core.parameters.shared import pooled
from ppl_models.core.parameters.smoothness import unpenalised
from ppl_models.observations.family import Family
from ppl_models.regression.coefficients import RegressionCoefficients
from ppl_models.regression.slopes import Slopes

# Keeps a label without rows, or a term that repeats others, where it is.
_RIDGE = 1e-11
_TINY = 1e-200
# Up to so many terms, sums are faster in blocks of so many rows than as matrix products.
_FEW_TERMS, _WIDTH = 12, 64

type ByLabel = Float[Array, " label"]


class Normal(Family):
    """The normal, with an M-step from weighted sums."""

    has_closed_form = True

    def typical(self, center: np.ndarray, sd: np.ndarray, variance: np.ndarray) -> Values:
        return {"loc": center, "scale": sd}

    def statistics(
        self, values: Values, y: Array, weights: Array, *, partly_missing: bool
    ) -> tuple[ByLabel, ByLabel, ByLabel]:
        """Weighted counts, sums and squares about each label's current mean."""
        residuals, weights = _present(y - values["loc"], weights)
        return weights.sum(0), (weights * residuals).sum(0), (weights * residuals**2).sum(0)

    def maximum(
        self,
        values: Values,
        statistics: tuple[ByLabel, ByLabel, ByLabel],
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        (count, total, squares), loc = statistics, parameters["loc"]

        def squares_about(new: Array) -> ByLabel:
            shift = new - values["loc"]
            return squares - shift * (2 * total - count * shift)

        # A mean that the labels share weighs each by its precision.
        precision = (values["scale"].min() / values["scale"]) ** 2
        shift = pooled(loc, total * precision) / (pooled(loc, count * precision) + _TINY)
        best = loc.nearest(values["loc"] + shift)
        is_exact = loc.is_flat or not loc.size
        return _with_scale(best, is_exact, count, squares_about, values, parameters, newton_steps)


def _present(residuals: Array, weights: Array) -> tuple[Array, Array]:
    missing = jnp.isnan(residuals)
    return jnp.where(missing, 0, residuals), jnp.where(missing, 0, weights)


def _with_scale(
    loc: Array,
    is_exact: bool,
    count: ByLabel,
    squares_about: Callable[[Array], ByLabel],
    values: Values,
    parameters: Mapping[str, Parameter],
    newton_steps: Array,
) -> Values:
    """The M-step, from a least-squares ``loc``. Newton steps follow unless that ``is_exact``."""
    scale = parameters["scale"]
    rows, squares = pooled(scale, count), pooled(scale, squares_about(loc))
    sd = jnp.sqrt(jnp.maximum(squares / (rows + _TINY), 0))
    best = {"loc": loc, "scale": jnp.where(rows > _TINY, sd, values["scale"])}
    if is_exact and (scale.is_flat or not scale.size):
        return nearest(parameters, best)

    def gain(new: Values) -> Array:
        squares = squares_about(new["loc"]) / new["scale"] ** 2
        return -(count * jnp.log(new["scale"]) + squares / 2).sum()

    return Joined(parameters).improve(gain, values, newton_steps, best)[0]


class LeastSquares(NamedTuple):
    """Each label's weighted sums of 1, ``x x'``, ``e x`` and ``e e``, for terms x and residuals e.

    They are the sufficient statistics of a normal whose ``loc`` has a formula.
    """

    weight: ByLabel
    gram: Float[Array, "label term term"]
    cross: Float[Array, "label term"]
    squares: ByLabel

    @classmethod
    def of(
        cls,
        design: Float[Array, "row term"],
        residuals: Float[Array, "row label"],
        weights: Float[Array, "row label"],
    ) -> "LeastSquares":
        """Add up the weighted rows. Those whose residual is NaN count for nothing."""
        residuals, weights = _present(residuals, weights)
        if design.shape[1] > _FEW_TERMS:
            weighted = weights * residuals
            gram = jnp.einsum("rk,rp,rq->kpq", weights, design, design)
            return cls(weights.sum(0), gram, weighted.T @ design, (weighted * residuals).sum(0))

        def in_blocks(rows: Float[Array, "row entry"]) -> Float[Array, "block width entry"]:
            return jnp.pad(rows, ((0, -len(rows) % _WIDTH), (0, 0))).reshape(
                -1, _WIDTH, rows.shape[1]
            )

        def add(total: LeastSquares, block: tuple[Array, ...]) -> tuple[LeastSquares, None]:
            x, e, w = map(turned, block)
            weighted = w[:, None] * x
            each = cls(w, weighted[:, :, None] * x, weighted * e[:, None], w * e**2)
            return jax.tree.map(jnp.add, total, each), None

        # Each place in a block keeps its own sums. These vectorise, and thin products do not.
        size, n_terms = weights.shape[1], design.shape[1]
        zero = cls(
            *(jnp.zeros((size, *[n_terms] * n, _WIDTH), weights.dtype) for n in (0, 2, 1, 0))
        )
        blocks = tuple(map(in_blocks, (design, residuals, weights)))
        return jax.tree.map(lambda sums: sums.sum(-1), jax.lax.scan(add, zero, blocks)[0])

    def squares_after(self, shift: Float[Array, "label term"]) -> ByLabel:
        """The sums of squared residuals once ``shift`` is added to the coefficients."""
        explained = 2 * self.cross - (self.gram * shift[:, None]).sum(-1)
        return self.squares - (shift * explained).sum(-1)

    def maximum(
        self, values: Values, parameters: Mapping[str, Parameter], newton_steps: Array
    ) -> Values:
        """The M-step from ``values``, at which the residuals were taken."""
        slopes = unpenalised(parameters["loc"])
        assert isinstance(slopes, RegressionCoefficients)
        before = slopes.standardised(values["loc"])

        def squares_about(new: Array) -> ByLabel:
            return self.squares_after(slopes.standardised(new) - before)

        if type(slopes) is Slopes and slopes.size == before.size:
            best = slopes.reported(before + _solve(self.gram, self.cross))
        else:
            best = self._constrained(slopes, values)
        is_exact = parameters["loc"].is_flat or not slopes.size
        return _with_scale(
            best, is_exact, self.weight, squares_about, values, parameters, newton_steps
        )

    def _constrained(self, slopes: RegressionCoefficients, values: Values) -> Array:
        """Generalised least squares in the free coordinates, with shared or fixed terms."""
        vector = slopes.unconstrain(values["loc"])
        if not slopes.size:
            return values["loc"]
        basis = jax.jacfwd(lambda free: slopes.standardised(slopes.constrain(free)))(vector)
        weighted = basis / values["scale"][:, None, None] ** 2
        gram = jnp.einsum("kpi,kpq,kqj->ij", weighted, self.gram, basis)
        return slopes.constrain(
            vector + _solve(gram, (weighted * self.cross[..., None]).sum((0, 1)))
        )


def _solve(gram: Float[Array, "*batch n n"], right: Float[Array, "*batch n"]) -> Array:
    diagonal = jnp.diagonal(gram, 0, -2, -1)
    ridge = _RIDGE * (diagonal + _RIDGE * diagonal.max(-1, keepdims=True)) + _TINY**0.5
    root = jnp.linalg.cholesky(gram + ridge[..., None] * np.eye(right.shape[-1]))
    return jax.scipy.linalg.cho_solve((root, True), right[..., None])[..., 0]
