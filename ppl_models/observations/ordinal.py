"""Ordered levels, cut from a logistic variable whose location is the label's ``predictor``."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float
from scipy.special import logit

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.errors import DataError, listed
from ppl_models.core.parameters import Elementwise, Parameter, Values, priors
from ppl_models.core.parameters.sites import JointPrior
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import REAL, Kind, Profile
from ppl_models.observations.categorical import Symbolic
from ppl_models.observations.family import Observations, Observed
from ppl_models.tables import labels

MAX_LEVELS = 200


class IndependentGaps(JointPrior):
    """Cutpoints with mean zero, and an independent prior on each gap between neighbours."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Cutpoints(Parameter):
    """Ascending cutpoints. Their mean is zero, since the predictors absorb any common shift.

    The coordinates and the prior are those of the ``gaps`` between them.
    """

    gaps: Elementwise

    @classmethod
    def build(
        cls, name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, typical: np.ndarray
    ) -> "Cutpoints":
        if np.isnan(fixed).any() != np.isnan(fixed).all() or (np.diff(fixed) <= 0).any():
            raise DataError(f"fixed[{name!r}] must give all the cutpoints, in ascending order.")
        if len(fixed) == 1:
            fixed = np.nan_to_num(fixed)
        usual = np.diff(typical)[None]
        weak = dist.LogNormal(np.log(usual), np.float64(1), validate_args=False)
        gaps = Elementwise.build(
            name, prior, np.diff(fixed)[None], weak, spread=usual, domain=(0, np.inf)
        )
        return cls(fixed, gaps.movable, gaps.index, gaps)

    def _of_gaps(self, gaps: Numbers) -> Numbers:
        xp, size = namespace(gaps, self.fixed), len(self.fixed)
        value = gaps[..., 0, :] @ np.tri(size, size - 1, -1).T
        return xp.where(self.varies, value - value.mean(-1, keepdims=True), self.fixed)

    @staticmethod
    def _gaps_of(value: Numbers) -> Numbers:
        return (value[..., 1:] - value[..., :-1])[..., None, :]

    def from_grid(self, grid: Numbers) -> Numbers:
        return self._of_gaps(self.gaps.from_grid(grid))

    def to_grid(self, value: Numbers) -> Numbers:
        return self.gaps.to_grid(self._gaps_of(value))

    def pack(self, value: Numbers) -> Numbers:
        """The coordinates, after a zero that keeps the value's shape."""
        grid = self.to_grid(value)[..., 0, :]
        return namespace(grid).concatenate([0 * value[..., :1], grid], -1)

    def unpack(self, packed: Numbers) -> Numbers:
        return self.from_grid(packed[..., None, 1:])

    def log_prior(self, value: Numbers) -> Numbers:
        return self.gaps.log_prior(self._gaps_of(value))

    def log_jacobian(self, grid: Numbers) -> Numbers:
        return self.gaps.log_jacobian(grid)

    def sample(self, key: Array) -> Array:
        return self._of_gaps(self.gaps.sample(key))

    def distribution(self) -> dist.Distribution:
        return IndependentGaps(self)

    def describe(self) -> str:
        return f"{self.gaps.describe()} on the gaps"

    @property
    def is_flat(self) -> bool:
        return self.gaps.is_flat

    def flaw(self, value: np.ndarray) -> str | None:
        return "must be in ascending order" if (np.diff(value) < 0).any() else None

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        edge = self.gaps.at_boundary(self._gaps_of(value))[..., 0, :]
        return np.concatenate([np.zeros_like(value[..., :1], bool), edge], -1)


def _predictor(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, typical: float
) -> Parameter:
    sd = max(2.5, np.ptp(profile.typical["cutpoints"]) / 2)
    weak = priors.normal(np.float64(typical), np.float64(sd))
    return Elementwise.build(name, prior, fixed, weak, center=typical)


PREDICTOR = REAL._replace(
    build=_predictor, weak="Normal with sd 2.5, about the value for all the data"
)
CUTPOINTS = Kind(
    Cutpoints.build,
    "LogNormal with sd 1 on the gaps, about those for all the data",
    None,
    None,
    is_common=True,
)


def level_log_probabilities(
    predictor: Float[Array, "*cell"], cutpoints: Float[Array, "*#cell cutpoint"]
) -> Float[Array, "*cell level"]:
    """The log-probability of each level.

    A level is at most ``j`` with probability ``sigmoid(cutpoints[j] - predictor)``.
    """

    def padded(terms: Array, before: int, after: int) -> Array:
        return jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(before, after)])

    offsets, gaps = cutpoints - predictor[..., None], jnp.maximum(jnp.diff(cutpoints), 1e-30)
    below, above = jax.nn.log_sigmoid(offsets), jax.nn.log_sigmoid(-offsets)
    return padded(below, 0, 1) + padded(above, 1, 0) + padded(jnp.log(-jnp.expm1(-gaps)), 1, 1)


def _counts(part: Observed, size: int) -> Float[np.ndarray, " level"]:
    return np.bincount(part[0][~np.isnan(part[0])].astype(int), minlength=size)


def _cumulative_logits(counts: Float[np.ndarray, "*label level"]) -> np.ndarray:
    totals = np.cumsum(counts + 0.5, -1)
    return logit(totals[..., :-1] / totals[..., -1:])


class OrderedLogistic(Symbolic):
    """Observations are the levels' positions. All labels have the same ``cutpoints``."""

    def distribution(self, arguments: Values) -> dist.Distribution:
        return dist.CategoricalLogits(level_log_probabilities(**arguments), validate_args=False)

    def mean(self, arguments: Values) -> Array:
        return jnp.exp(level_log_probabilities(**arguments))

    def axes(self, argument: str) -> tuple[str, ...]:
        return ("cutpoint",) * (argument == "cutpoints")

    def labels(self, axis: str, profile: Profile) -> tuple[Hashable, ...]:
        return tuple(f"{low}|{high}" for low, high in itertools.pairwise(profile.symbols))

    def symbols(
        self, names: tuple[Hashable, ...], column: pd.Series | None, table: Any
    ) -> tuple[Hashable, ...]:
        """The levels, in order. Known cutpoints in ``table`` declare them as 0, 1, 2, ..."""
        levels = () if column is None else labels.labels_of(column)
        if np.ndim(table) and set(levels) <= set(declared := range(np.shape(table)[-1] + 1)):
            levels = tuple(declared)
        is_declared = column is not None and isinstance(column.dtype, pd.CategoricalDtype)
        if any(isinstance(level, str) for level in levels) and not (
            column is not None and is_declared and column.cat.ordered
        ):
            raise DataError(
                f"Column {names[0]!r} holds the text {listed(levels)}, which has no order. Give "
                "it one, as pd.Categorical(column, levels, ordered=True) does."
            )
        if not 2 <= len(levels) <= MAX_LEVELS:
            raise DataError(
                f"The ordered column {names[0]!r} has {len(levels)} levels, but needs 2 to "
                f"{MAX_LEVELS}."
            )
        return levels

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        logits = _cumulative_logits(parts.total(_counts, len(symbols)))
        typical = {"predictor": float(-logits.mean()), "cutpoints": logits - logits.mean()}
        return Profile(symbols, typical=typical)

    def features(self, y: Observations, given: Values, profile: Profile) -> np.ndarray:
        return np.nan_to_num(3 * y / (len(profile.symbols) - 1) - 1.5)

    def guess(
        self,
        y: Observations,
        weights: np.ndarray,
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        """Rough predictors, given the cutpoints of all the rows together."""
        counts = self.weighted_counts(y, weights, profile)
        offsets = profile.typical["cutpoints"] - _cumulative_logits(counts)
        return {"predictor": np.median(offsets, 1)}

    def sort_keys(self, packed: Values) -> list[np.ndarray]:
        return super().sort_keys({"predictor": packed["predictor"]})
