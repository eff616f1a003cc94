"""The weak priors of several normals: covariances about a learnt scale, and correlated means.

With ``C`` the covariance of all the rows, and ``nu`` the number of columns plus one,

    scale         ~ Wishart(nu, C)
    covariance[k] ~ InverseWishart(nu, scale)        (Richardson and Green, 1997)
    loc[k]        ~ MultivariateNormal(mean, 2.5^2 C)

so a linear map of the data maps the posterior and changes nothing else. The scale is integrated
out. What is left is ``exp(nu / 2 * likeness)`` over the measure that linear maps preserve, where

    likeness = sum of log|precision| - (K + 1) log|mean of the precisions|

over the K covariances and ``C``. It is zero when all are equal. A proper prior needs ``nu`` to grow
with the columns, and its mode would widen a thin label. So the point engines put ``count`` in the
place of ``nu``: one observation, or as few more as keep a label from collapsing onto a few rows.
Variances are the same with one column at a time.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from scipy.special import gammaln

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Elementwise, Parameter, priors
from ppl_models.core.parameters.covariances import Covariances, whitener
from ppl_models.core.parameters.sites import JointPrior
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances
from ppl_models.observations.multivariate_normal.structures import CovarianceCode
from ppl_models.observations.multivariate_normal.variances import WeakVariances, variances
from ppl_models.observations.rounding import Rounding

_EXTRA_FREEDOM = 1
# The most draws from a prior that are made in search of one above the floor.
_MOST_TRIES = 200


class HierarchicalInverseWishart(JointPrior):
    """Inverse Wisharts with a common Wishart scale, which is integrated out."""


class HierarchicalInverseGamma(JointPrior):
    """Inverse gammas with a common gamma scale for each column, which is integrated out."""


class TotalCovariance(NamedTuple):
    """The covariance of all the rows, made positive definite by a ``ridge``.

    The ridge lies in the directions in which the rows do not vary, and so is usually zero.
    """

    matrix: Float[np.ndarray, "column column"]
    ridge: Float[np.ndarray, "column column"]

    @classmethod
    def of(cls, correlation: np.ndarray, sd: np.ndarray, local: np.ndarray) -> "TotalCovariance":
        """Build it from the columns' correlations, which are 0 for a constant column.

        ``local`` is the sd within a label, roughly.
        """
        sizes, axes = np.linalg.eigh(correlation)
        without_variance = axes[:, sizes < 1e-12 * len(sd)]
        ridge = without_variance @ without_variance.T * np.mean((local / sd) ** 2) / 2
        return cls((correlation + ridge) * np.outer(sd, sd), ridge * np.outer(sd, sd))


def can_learn_scale(n_rows: float, n_columns: int, n_labels: int) -> bool:
    """Whether there are rows enough to learn a scale.

    With fewer, the labels could all lie on parallel planes and have no variance.
    """
    return n_rows >= 2 * (n_columns + n_labels)


def _log_constant(size: int, n_free: np.ndarray) -> np.ndarray:
    """The normalising constant of the prior of ``n_free`` matrices with ``size`` columns."""
    half, members = (size + _EXTRA_FREEDOM) / 2, n_free + 1

    def log_gamma(argument: np.ndarray) -> np.ndarray:
        terms = gammaln(argument[..., None] - np.arange(size) / 2)
        return terms.sum(-1) + size * (size - 1) / 4 * np.log(np.pi)

    together = log_gamma(np.asarray(members * half)) - members * log_gamma(np.asarray(half))
    return np.asarray(together - members * half * size * np.log(members))


class _Lightened(Parameter):
    """A parameter whose `log_prior` is weaker than its prior. `log_jacobian` adds the rest."""

    def log_jacobian(self, grid: Numbers) -> Numbers:
        value = self.from_grid(grid)
        return self.site_log_jacobian(grid) + self.full_log_prior(value) - self.log_prior(value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class PooledCovariances(_Lightened, Covariances):
    """Covariances about a learnt scale. ``scatter`` is the ridge, and fixed ones play no part."""

    total: Float[np.ndarray, "column column"]
    total_precision: Float[np.ndarray, "column column"]

    @classmethod
    def about(
        cls, plain: Covariances, total: TotalCovariance, floor: np.ndarray
    ) -> "PooledCovariances":
        """Replace the prior of ``plain``."""
        size, n_free = len(floor), plain.movable[:, 0].sum()
        count = max(1, (size + 1) / n_free) if n_free > 1 else 1
        weak = replace(
            plain,
            floor=floor,
            count=np.asarray(float(count)),
            scatter=total.ridge,
            constant=_log_constant(size, n_free),
        )
        whiten = whitener(total.matrix)[0]
        return cls(**vars(weak), total=total.matrix, total_precision=whiten.T @ whiten)

    @property
    def _freedom(self) -> int:
        return self.shape[-1] + _EXTRA_FREEDOM

    def _pool(self, value: Numbers) -> tuple[Array, Array]:
        """The sum of the free matrices' precisions, and the sum of their log determinants."""
        whiten, log_determinant = whitener(jnp.reshape(value, (-1, *self.total.shape)))
        free = self.movable[:, 0]
        precision = jnp.where(free[:, None, None], whiten.mT @ whiten, 0).sum(0)
        return precision, jnp.where(free, log_determinant, 0).sum()

    def _log_weight(self, value: Numbers, count: Numbers, power: int) -> Array:
        """The log prior up to a constant, with ``count`` as nu and each determinant's ``power``."""
        precision, log_determinant = self._pool(value)
        members = self.movable[:, 0].sum() + 1
        pair = jnp.stack([(precision + self.total_precision) / members, self.total_precision])
        of_mean, of_total = 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(pair), 0, 1, 2)).sum(1)
        likeness = of_total - log_determinant - members * of_mean
        return (count * likeness - power * log_determinant - (self.scatter * precision).sum()) / 2

    def log_prior(self, value: Numbers) -> Array:
        return self._log_weight(value, self.count, 0)

    def full_log_prior(self, value: Numbers) -> Array:
        return self.constant + self._log_weight(value, self._freedom, self.shape[-1] + 1)

    def prior_scatter(self, value: Numbers) -> Array:
        """``count`` observations with the harmonic mean of the covariances and the total."""
        whiten = whitener(self._pool(value)[0] + self.total_precision)[0]
        return self.scatter + self.count * (self.movable[:, 0].sum() + 1) * whiten.mT @ whiten

    def distribution(self) -> dist.Distribution:
        return HierarchicalInverseWishart(self)

    def sample(self, key: Array) -> Array:
        def draw(key: Array) -> Array:
            keys, freedom = jax.random.split(key), float(self._freedom)
            scale = dist.Wishart(freedom, self.total, validate_args=False).sample(keys[0])
            each = dist.InverseWishart(freedom, scale + self.scatter, validate_args=False)
            return each.sample(keys[1], self.shape[:-2])

        def is_outside(value: Array) -> Array:
            return ~jnp.isfinite(self.to_grid(value)).all()

        return self.nearest(priors.draw_until(draw, is_outside, key, self.shape, _MOST_TRIES))

    def describe(self) -> str:
        freedom = self._freedom
        return f"InverseWishart({freedom}, S), with S ~ Wishart({freedom}, the data's covariance)"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class PooledVariances(_Lightened, WeakVariances):
    """Variances ``[label, ...]`` about a learnt scale for each column, whose total is ``unit``."""

    constant: Float[np.ndarray, ""]

    @classmethod
    def about(cls, plain: WeakVariances, ridge: Numbers) -> "PooledVariances":
        """Replace the prior of ``plain``. ``ridge`` is zero except for a constant column."""
        weak = replace(plain, count=np.ones(()), scatter=np.full(plain.shape, ridge))
        constant = np.asarray(_log_constant(1, plain.varies.sum(0)).sum())
        return cls(**vars(weak), constant=constant)

    def _harmonic_mean(self, value: Numbers) -> Array:
        precisions = jnp.where(self.varies, 1 / value, 0).sum(0) + 1 / self.unit[0]
        return (self.varies.sum(0) + 1) / precisions

    def _log_weight(self, value: Numbers, count: Numbers, power: int) -> Array:
        mean = self._harmonic_mean(value)
        each = count * jnp.log(mean / value) - power * jnp.log(value) - self.scatter / value
        return (
            jnp.where(self.varies, each, 0).sum() + count * jnp.log(mean / self.unit[0]).sum()
        ) / 2

    def log_prior(self, value: Numbers) -> Array:
        return self._log_weight(value, self.count, 0)

    def full_log_prior(self, value: Numbers) -> Array:
        return self.constant + self._log_weight(value, 1 + _EXTRA_FREEDOM, 2)

    def prior_scatter(self, value: Numbers) -> Array:
        return self.scatter + self.count * self._harmonic_mean(value)

    def distribution(self) -> dist.Distribution:
        return HierarchicalInverseGamma(self)

    def sample(self, key: Array) -> Array:
        def draw(key: Array) -> Array:
            shape = (len(self.unit) + 1, *self.shape[1:])
            gammas = jax.random.gamma(key, (1 + _EXTRA_FREEDOM) / 2, shape)
            return (self.unit * gammas[0] + self.scatter / 2) / gammas[1:]

        def is_outside(value: Array) -> Array:
            return (self.varies & (value < self.origin)).any(0)

        return self.nearest(priors.draw_until(draw, is_outside, key, self.shape, _MOST_TRIES))

    def describe(self) -> str:
        shape = (1 + _EXTRA_FREEDOM) / 2
        return f"InverseGamma({shape:g}, s), with s ~ Gamma({shape:g}, scale=the data's variance)"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class CorrelatedMeans(Elementwise):
    """Means ``[label, column]`` with a multivariate normal prior, whose marginals are ``prior``."""

    root: Float[np.ndarray, "column column"]
    precision: Float[np.ndarray, "column column"]

    @classmethod
    def about(cls, plain: Elementwise, covariance: np.ndarray) -> Elementwise:
        """Replace the prior of ``plain``, unless a mean is fixed in only some of its columns."""
        if (plain.varies.any(1) != plain.varies.all(1)).any():
            return plain
        whiten = whitener(covariance)[0]
        return cls(**vars(plain), root=np.linalg.cholesky(covariance), precision=whiten.T @ whiten)

    def log_prior(self, value: Numbers) -> Array:
        offsets = jnp.where(self.varies, value - self.origin, 0)
        volume = jnp.log(np.sqrt(2 * np.pi) * jnp.diagonal(self.root))
        return -(offsets @ self.precision * offsets / 2 + self.varies * volume).sum()

    def distribution(self) -> dist.Distribution:
        prior = dist.MultivariateNormal(self.origin, scale_tril=self.root, validate_args=False)
        return prior if self.size == self.fixed.size else prior.mask(self.varies[:, 0])

    def sample(self, key: Array) -> Array:
        offsets = jax.random.normal(key, self.shape) @ self.root.T
        return jnp.where(self.varies, self.origin + offsets, self.fixed)

    def describe(self) -> str:
        return f"{super().describe()}, correlated as the data is"


@dataclass(frozen=True, eq=False)
class NormalPriors:
    """Builds the parameters of ``n_labels`` normals, with a learnt scale if there are rows enough.

    ``local`` is each column's sd within a label, roughly. Where the scale is not learnt, the weak
    prior is worth ``count`` observations with the ``typical`` variances. Data without ``rounding``
    has no learnt scale, and data without a ``correlation`` has none for matrices.
    """

    n_labels: int
    sd: Float[np.ndarray, " column"]
    local: Float[np.ndarray, " column"]
    correlation: Float[np.ndarray, "column column"] | None
    rounding: Rounding | None
    typical: Float[np.ndarray, " column"]
    count: float

    def _learns_scale(self, n_columns: int) -> bool:
        """Whether there are rows enough, for covariances among ``n_columns`` at a time."""
        rounding = self.rounding
        return rounding is not None and can_learn_scale(
            rounding.n_values.max(), n_columns, self.n_labels
        )

    @cached_property
    def _total(self) -> TotalCovariance | None:
        if self.correlation is None or not self._learns_scale(len(self.sd)):
            return None
        return TotalCovariance.of(self.correlation, self.sd, self.local)

    def means(self, plain: Elementwise, prior: priors.Prior, width: float) -> Elementwise:
        """Give a weak prior, which is ``width`` sds wide, the data's correlations."""
        if prior != "weak" or self._total is None:
            return plain
        return CorrelatedMeans.about(plain, width**2 * self._total.matrix)

    def matrices(
        self, name: str, prior: priors.Prior, fixed: np.ndarray, floor: np.ndarray
    ) -> Covariances:
        """Covariance matrices without a structure."""
        plain = Covariances.build(
            name, prior, fixed, unit=self.sd, typical=self.typical, count=self.count, floor=floor
        )
        if prior != "weak" or self._total is None:
            return plain
        return PooledCovariances.about(plain, self._total, floor)

    def variances(
        self, name: str, prior: priors.Prior, fixed: np.ndarray, floor: np.ndarray
    ) -> Elementwise:
        """Variances ``[label, column]``, or ``[label]`` for one that all the columns share."""
        unit, typical = self.sd**2, self.typical
        ridge = typical * (self.rounding is not None and self.rounding.is_constant)
        if fixed.ndim == 1:
            unit, typical, floor, ridge = unit.mean(), typical.mean(), floor.mean(), ridge.min()
        own = variances(
            name, prior, fixed, unit=unit, typical=typical, count=self.count, floor=floor
        )
        if isinstance(own, WeakVariances) and self._learns_scale(1):
            return PooledVariances.about(own, ridge)
        return own

    def structured(
        self,
        name: str,
        prior: priors.Prior,
        fixed: np.ndarray,
        floor: np.ndarray,
        structure: CovarianceCode,
    ) -> StructuredCovariances:
        """Matrices with a structure; or their diagonals, if ``fixed`` is ``[label, column]``."""
        n_free, size, total = 1 if structure.is_tied else self.n_labels, len(self.sd), self.sd**2
        if size == 1:
            structure = CovarianceCode(structure.volume, "I", "I")
        free: Covariances | Elementwise
        if structure.is_diagonal:
            free = self.variances(name, prior, np.full((n_free, size), np.nan), floor)
        else:
            free = self.matrices(name, prior, np.full((n_free, size, size), np.nan), floor)
            total = np.diag(total) if self._total is None else self._total.matrix
        return StructuredCovariances.build(
            name, structure, fixed, free, total=total, floor=floor, is_weak=prior == "weak"
        )
