"""What a model asks of a family of observations, with defaults that suit most."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import POSITIVE, Kind, Profile
from ppl_models.observations.rounding import Rounding
from ppl_models.tables import columns, statistics

type Observations = Float[np.ndarray, "row column"]
# A part of the data: its observations, and the arguments that it gives for them.
type Observed = tuple[Observations, Values]
type Bounds = tuple[Float[Array, "*cell column"], Float[Array, "*cell column"]]

_LITTLE = 1e-3
_IF_ZEROS = " If zeros are real, add zero_inflated=True to its ppl.Emission."


def _as_they_are(y: np.ndarray, **_: np.ndarray) -> np.ndarray:
    return y


def observed_columns(part: Observed) -> statistics.Columns:
    return part[0].T, None


def _center_and_spread(found: statistics.Moments) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and sd. A constant column's own size stands in for its sd."""
    center = np.where(found.low == found.high, found.low, found.mean)
    size = np.abs(center) + (center == 0)
    return center, np.where(found.high > found.low, np.sqrt(found.variance), size)


def profile_of_samples(y: Float[np.ndarray, "sample row"]) -> Profile:
    """One `Profile` for a normal's priors on many samples, with arrays ``[sample, 1]``."""
    parts = Parts([(y, None)])
    found = statistics.moments(parts)
    (center, spread), rounding = _center_and_spread(found), Rounding.of(parts, found)
    return Profile(
        center=center[:, None],
        spread=spread[:, None],
        scale_floor=rounding.least_sd[:, None],
        rounding=rounding,
        reach=found.reach[:, None],
    )


@dataclass(frozen=True, eq=False)
class Family:
    """A NumPyro distribution with one member per label. Most families need only these fields.

    Attributes
    ----------
    make, arguments
        The distribution's class, and the kind of each argument that is estimated.
    from_moments
        The method of moments: rough arguments from the mean and the variance of the `points`.
    possible, requirement
        Which observations can occur, and that in words.
    summarised
        Maps observations to their `points`, as a logarithm does for a log-normal.
    given
        Arguments that the data supplies, such as a number of trials.
    cdf
        For distributions whose own ``cdf`` is missing.

    Observations are floats with NaN where they are missing, and arguments have labels first.
    """

    make: Callable[..., dist.Distribution]
    arguments: Mapping[str, Kind]
    from_moments: Callable[[np.ndarray, np.ndarray], Values] = field(
        default=lambda mean, variance: {}
    )
    possible: Callable[..., np.ndarray] | None = None
    requirement: str = "numbers"
    is_discrete: bool = False
    summarised: Callable[..., np.ndarray] = _as_they_are
    given: tuple[str, ...] = ()
    cdf: Callable[[Any, Array], Array] = field(default=lambda member, y: member.cdf(y))

    @property
    def has_closed_form(self) -> bool:
        """Whether it has an M-step from sufficient statistics."""
        return False

    @property
    def is_vector(self) -> bool:
        """Whether it reads several columns."""
        return False

    @property
    def is_circular(self) -> bool:
        """Whether its values are angles in radians, the same a turn apart."""
        return False

    # A symbolic family reads labels, and one with a zero mass has a ``gate``.
    is_symbolic: ClassVar[bool] = False
    has_zero_mass: ClassVar[bool] = False

    def axes(self, argument: str) -> tuple[str, ...]:
        """What an argument's axes after the label's are called."""
        axis = "symbol" if self.is_symbolic else "column"
        return (axis, f"{axis}_bis")[: self.arguments[argument].n_axes]

    def labels(self, axis: str, profile: Profile) -> tuple[Hashable, ...]:
        """The labels along one of the `axes`."""
        return profile.symbols

    def distribution(self, arguments: Values) -> dist.Distribution:
        """The NumPyro distribution with these arguments."""
        return self.make(**arguments, validate_args=False)

    def read(
        self, named: list[pd.Series], given: Values, symbols: tuple[Hashable, ...]
    ) -> Observations:
        """The ``named`` columns as numbers. Values that the family cannot give are refused."""
        numbers = [columns.numbers(column) for column in named]
        y = np.array(numbers).T if self.is_vector else numbers[0][:, None]
        if self.possible is None:
            return y
        with np.errstate(invalid="ignore"):
            impossible = ~np.isnan(y) & ~self.possible(
                y, **{name: value[:, None] for name, value in given.items()}
            )
        for column, own, bad in zip(named, y.T, impossible.T, strict=True):
            columns.refuse_rows(
                column,
                bad,
                f"must hold {self.requirement}, but has something else",
                "Correct it, or choose another family." + _IF_ZEROS * bool((own[bad] == 0).any()),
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
        """The observations on the scale on which their means and variances are taken."""
        if self.summarised is _as_they_are:
            return y
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.summarised(y, **{name: value[:, None] for name, value in given.items()})

    def _columns(self, part: Observed) -> statistics.Columns:
        return self.points(*part).T, None

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        """Summarise the training data, whose parts are `Observed`, for the priors and starts."""
        points = parts.derive(self._columns)
        count, _, variance, low, high = found = statistics.moments(points)
        varies = high > low
        center, spread = _center_and_spread(found)
        variance = (count * variance * varies + spread**2) / (count + 1 + _LITTLE)
        typical = {name: value[0] for name, value in self.typical(center, spread, variance).items()}
        rounding = None if self.is_discrete else self.rounding(parts, points, found)
        if self.is_vector:
            correlation = None if self.is_discrete else statistics.correlations(points, found)
            return Profile(
                symbols,
                center,
                spread,
                typical=typical,
                rounding=rounding,
                reach=found.reach,
                correlation=correlation,
            )
        is_in_data_units = self.summarised is _as_they_are
        scale_floor = float(rounding.least_sd[0]) if rounding and is_in_data_units else 0.0
        has_log_range = POSITIVE in self.arguments.values() and varies[0] and low[0] >= 0
        return Profile(
            symbols,
            float(center[0]),
            float(spread[0]),
            scale_floor=scale_floor,
            typical=typical,
            rounding=rounding,
            reach=float(found.reach[0]),
            log_range=math.log(center[0] / statistics.least_positive(points))
            if has_log_range
            else 0.0,
        )

    def rounding(self, parts: Parts, points: Parts, moments: statistics.Moments) -> Rounding:
        """Find how the observations are rounded. ``moments`` are those of the ``points``."""
        if self.summarised is not _as_they_are:
            points = parts.derive(observed_columns)
            moments = statistics.moments(points)
        return Rounding.of(points, moments)

    def typical(self, center: np.ndarray, sd: np.ndarray, variance: np.ndarray) -> Values:
        """The arguments of one label for all rows. ``variance`` is kept well away from zero."""
        return self.rough(center[None], variance[None], None)

    def features(
        self, y: Observations, given: Values, profile: Profile
    ) -> Float[np.ndarray, "row feature"]:
        """Numbers of about unit scale on which to cluster rows for a start; zero where missing."""
        return np.nan_to_num((self.points(y, given) - profile.center) / profile.spread)

    def weighted_moments(
        self,
        y: Observations,
        weights: Float[np.ndarray, "row label"],
        given: Values,
        profile: Profile,
    ) -> tuple[Float[np.ndarray, "label column"], Float[np.ndarray, "label column"]]:
        """Each label's weighted mean and variance of the `points`.

        They are shrunk a little towards a narrow label at the centre, so that a label without rows
        has some too.
        """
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
        weights: Float[np.ndarray, "row label"],
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        """Rough arguments for labels that have these weights on the rows."""
        return self.rough(*self.weighted_moments(y, weights, given, profile), rng)

    def rough(
        self,
        mean: Float[np.ndarray, "label column"],
        variance: Float[np.ndarray, "label column"],
        rng: np.random.Generator | None,
    ) -> Values:
        """Arguments that give about these moments."""
        return (
            self.from_moments(mean, variance)
            if self.is_vector
            else self.from_moments(mean[:, 0], variance[:, 0])
        )

    def sort_keys(self, packed: Values) -> list[Float[np.ndarray, " label"]]:
        """Scale-free numbers that put the labels in order, the first deciding."""
        return [key for value in packed.values() for key in value.reshape(len(value), -1).T[:8]]

    def given_missing(
        self, arguments: Values, y: Float[Array, "*cell column"]
    ) -> tuple[dist.Distribution, Array]:
        """The distribution of what is observed, and ``y`` as its value, with gaps filled."""
        member = self.distribution(arguments)
        y = y if self.is_vector else y[..., 0]
        y = jnp.where(jnp.isnan(y), member.support.feasible_like(y), y)
        return member, y.astype(int) if self.is_symbolic else y

    def log_density(
        self, arguments: Values, y: Float[Array, "row column"], *, partly_missing: bool
    ) -> Float[Array, "row label"]:
        """Zero where ``y`` is missing. The arguments are ``[row or 1, label, ...]``.

        ``partly_missing`` says whether some row has only some of its columns.
        """
        member, value = self.given_missing(arguments, y[:, None])
        return jnp.where(jnp.isnan(y), 0, member.log_prob(value))

    def sample(self, arguments: Values, key: Array) -> Float[Array, "*cell column"]:
        """One draw for each cell of the arguments."""
        counts = {name: arguments[name].astype(int) for name in self.given}
        drawn = self.distribution(arguments | counts).sample(key).astype(float)
        return drawn if self.is_vector else drawn[..., None]

    def mean(self, arguments: Values) -> Float[Array, "*cell column"]:
        """The mean for each cell of the arguments."""
        mean = self.distribution(arguments).mean
        return mean if self.is_vector else mean[..., None]

    def probability_below(
        self, arguments: Values, y: Float[Array, "*cell column"]
    ) -> Float[Array, "*cell column"]:
        """Each column's own distribution function."""
        return self.cdf(self.distribution(arguments), y if self.is_vector else y[..., 0]).reshape(
            *jnp.broadcast_shapes(self.distribution(arguments).batch_shape, y.shape[:-1]), -1
        )

    def probability_bounds(
        self, arguments: Values, y: Float[Array, "*cell column"], cut: Numbers
    ) -> Bounds:
        """The probability of less than ``y``, and of no more than it. Angles run from ``cut``."""
        upper = self.probability_below(arguments, y)
        if not self.is_discrete:
            return upper, upper
        return jnp.where(y > 0, self.probability_below(arguments, jnp.maximum(y - 1, 0)), 0), upper

    def statistics(
        self,
        values: Values,
        y: Float[Array, "row column"],
        weights: Float[Array, "row label"],
        *,
        partly_missing: bool,
    ) -> Tree:
        """For a family with a closed form: expected statistics that add up over rows."""
        raise NotImplementedError

    def maximum(
        self,
        values: Values,
        statistics: Tree,
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        """For a family with a closed form: the M-step from its `statistics` at ``values``."""
        raise NotImplementedError
