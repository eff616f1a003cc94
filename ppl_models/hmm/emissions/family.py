"""What the hidden Markov model asks of an emission family, with defaults that suit most."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.parts import Parts
from ppl_models.hmm.emissions.arguments import Kind, Profile
from ppl_models.hmm.kernel import Term
from ppl_models.tables import columns, statistics

type Observations = Float[np.ndarray, "row column"]
# A part of the data: its observations, and the arguments that it gives for them.
type Observed = tuple[Observations, Values]

_LITTLE = 1e-3


def _as_they_are(y: np.ndarray, **_: Any) -> np.ndarray:
    return y


@dataclass(frozen=True, eq=False)
class Family:
    """A NumPyro distribution with one member per state. Most families are one entry of these
    fields.

    Attributes
    ----------
    make, arguments
        The distribution's class, and the kind of each argument that is estimated.
    moments
        Rough arguments from a mean and a variance of the ``summarised`` observations.
    possible, requirement
        Which observations can occur, and that in words.
    given
        Arguments that the data supplies, such as a number of trials.
    cdf
        For distributions whose own ``cdf`` is missing.

    Observations are floats with NaN where they are missing, and arguments have states first.
    """

    make: Callable[..., dist.Distribution]
    arguments: Mapping[str, Kind]
    moments: Callable[[np.ndarray, np.ndarray], Values] = field(default=lambda mean, variance: {})
    possible: Callable[..., np.ndarray] | None = None
    requirement: str = "numbers"
    is_discrete: bool = False
    summarised: Callable[..., np.ndarray] = _as_they_are
    given: tuple[str, ...] = ()
    cdf: Callable[[Any, Array], Array] = field(default=lambda member, y: member.cdf(y))

    # A fused family evaluates its own kernel term; a vector one reads several columns.
    is_fused: ClassVar[bool] = False
    is_vector: ClassVar[bool] = False
    is_symbolic: ClassVar[bool] = False
    # A circular family's values are angles in radians, the same a turn apart.
    is_circular: ClassVar[bool] = False

    def distribution(self, arguments: Values) -> dist.Distribution:
        return self.make(**arguments, validate_args=False)

    def read(
        self, named: list[pd.Series], given: Values, symbols: tuple[Hashable, ...]
    ) -> Observations:
        numbers = [columns.numbers(column) for column in named]
        y = np.array(numbers).T if self.is_vector else numbers[0][:, None]
        if self.possible is None:
            return y
        with np.errstate(invalid="ignore"):
            impossible = ~np.isnan(y) & ~self.possible(
                y, **{name: value[:, None] for name, value in given.items()}
            )
        for column, bad in zip(named, impossible.T, strict=True):
            columns.refuse_rows(
                column,
                bad,
                f"must hold {self.requirement}, but has something else",
                "Correct it, or choose another family.",
            )
        return y

    def write(self, y: Float[np.ndarray, " row"], profile: Profile) -> Any:
        """One column of the inverse of `read`."""
        return y.astype(np.int64) if self.is_discrete and not np.isnan(y).any() else y

    def symbols(
        self, names: tuple[Hashable, ...], column: pd.Series | None, table: Any
    ) -> tuple[Hashable, ...]:
        """Labels for the arguments' last axes, from the data or a fixed or known ``table``."""
        return names if self.is_vector else ()

    def points(self, y: Observations, given: Values) -> Observations:
        if self.summarised is _as_they_are:
            return y
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.summarised(y, **{name: value[:, None] for name, value in given.items()})

    def _columns(self, part: Observed) -> statistics.Columns:
        return self.points(*part).T, None

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        """Of training data whose parts are `Observed`."""
        points = parts.derive(self._columns)
        count, center, variance, low, high = statistics.moments(points)
        varies = high > low
        center = np.where(low == high, low, center)
        spread = np.where(varies, np.sqrt(variance), np.abs(center) + (center == 0))
        step = 0.0 if self.is_vector else statistics.resolution(points, count[0], 1e-6 * spread[0])
        if self.is_fused:
            typical = {"loc": center, "scale": spread}
        else:
            variance = (count * variance * varies + spread**2) / (count + 1 + _LITTLE)
            typical = self.rough(center[None], variance[None], None)
        if not self.is_vector:
            center, spread = float(center[0]), float(spread[0])
        return Profile(
            symbols, center, spread, step, {name: value[0] for name, value in typical.items()}
        )

    def features(
        self, y: Observations, given: Values, profile: Profile
    ) -> Float[np.ndarray, "row feature"]:
        """Numbers of about unit scale on which to cluster rows for a start; zero where missing."""
        return np.nan_to_num((self.points(y, given) - profile.center) / profile.spread)

    def weighted_moments(
        self,
        y: Observations,
        weights: Float[np.ndarray, "row state"],
        given: Values,
        profile: Profile,
    ) -> tuple[Float[np.ndarray, "state column"], Float[np.ndarray, "state column"]]:
        """Means and variances, kept usable by a little weight on a narrow state in the middle."""
        offsets = self.points(y, given) - profile.center
        count = weights.T @ np.isfinite(offsets) + _LITTLE
        offsets = np.where(np.isfinite(offsets), offsets, 0)
        mean = weights.T @ offsets / count
        squares = np.maximum(weights.T @ offsets**2 - count * mean**2, 0)
        return profile.center + mean, (squares + (profile.spread / weights.shape[1]) ** 2) / (
            count + 1
        )

    def guess(
        self,
        y: Observations,
        weights: Float[np.ndarray, "row state"],
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        """Rough arguments for states that own the rows in these proportions."""
        return self.rough(*self.weighted_moments(y, weights, given, profile), rng)

    def rough(
        self,
        mean: Float[np.ndarray, "state column"],
        variance: Float[np.ndarray, "state column"],
        rng: np.random.Generator | None,
    ) -> Values:
        """Arguments that give about these moments."""
        return (
            self.moments(mean, variance)
            if self.is_vector
            else self.moments(mean[:, 0], variance[:, 0])
        )

    def sort_keys(self, packed: Values) -> list[Float[np.ndarray, " state"]]:
        """Scale-free numbers that put the states in order, the first deciding."""
        return [key for value in packed.values() for key in value.reshape(len(value), -1).T[:8]]

    def log_density(
        self, arguments: Values, y: Float[Array, "*cell column"]
    ) -> Float[Array, "*cell"]:
        """Zero where ``y`` is missing. The arguments' leading axes broadcast against the cells."""
        member, missing = self.distribution(arguments), jnp.isnan(y[..., 0])
        y = jnp.where(missing, member.support.feasible_like(y[..., 0]), y[..., 0])
        return jnp.where(missing, 0, member.log_prob(y.astype(int) if self.is_symbolic else y))

    def sample(self, arguments: Values, key: Array) -> Float[Array, "*cell column"]:
        counts = {name: arguments[name].astype(int) for name in self.given}
        drawn = self.distribution(arguments | counts).sample(key).astype(float)
        return drawn if self.is_vector else drawn[..., None]

    def mean(self, arguments: Values) -> Float[Array, "*cell column"]:
        mean = self.distribution(arguments).mean
        return mean if self.is_vector else mean[..., None]

    def probability_below(
        self, arguments: Values, y: Float[Array, "*cell column"]
    ) -> Float[Array, "*cell column"]:
        """Each column's own distribution function."""
        return self.cdf(self.distribution(arguments), y if self.is_vector else y[..., 0]).reshape(
            *jnp.broadcast_shapes(self.distribution(arguments).batch_shape, y.shape[:-1]), -1
        )

    def term(self, values: Values, anchor: Values, y: Float[Array, "step lane"]) -> Term:
        """For a fused family: the log density as a kernel term.

        With ``anchor`` held still, the density must be linear in the term's values. The gradient is
        then a sufficient statistic, and its product with the term's values is EM's objective.
        """
        raise NotImplementedError

    def maximum(
        self, values: Values, statistics: Any, parameters: dict[str, Parameter]
    ) -> tuple[Values, bool]:
        """For a fused family: a closed-form step, and whether it is already the exact M-step."""
        raise NotImplementedError

    def __reduce__(self) -> Any:
        # Compiled code is kept by a family's identity, which must survive the trip to a worker.
        from ppl_models.hmm.emissions.specification import name_of, resolve

        return resolve, (name_of(self),)
