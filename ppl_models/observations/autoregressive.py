"""Hamilton's autoregression, in deviations from each row's own state mean.

    y[t] = loc[t] + sum over i of ar[i] * (y[t - i] - loc[t - i]) + noise[t]

``loc[t]`` is that of the state at row ``t``. So an observation depends on a *history* of states:
the present one and one for each lag, numbered as the digits of one number.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.parameters import Parameter, Values, priors
from ppl_models.observations.arguments import LOCATION, Kind, Profile
from ppl_models.observations.family import Family, Observations
from ppl_models.regression.autoregression import LagSlopes
from ppl_models.regression.formulas import Design
from ppl_models.regression.slopes import Slopes

# What a row is given: the observations before it, and their rows of the design for ``loc``.
PAST, PAST_TERMS = "past", "past_terms"


def _coefficients(
    name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: object
) -> Parameter:
    lags = {str(lag): ("y", lag) for lag in range(1, fixed.shape[-1] + 1)}
    design = Design("1", {}, {}, {}, tuple(lags), np.zeros(len(lags)), np.ones(len(lags)))
    plain = Slopes.build(name, prior, fixed, design, 0.0, 1.0)
    # One state's mean is in another's likelihood, so an M-step cannot treat them apart.
    plain = replace(plain, movable=plain.movable.reshape(1, -1))
    return LagSlopes.of(plain, design.terms, lags, ["y"])


AR = Kind(_coefficients, "Normal(0, 1), then (0, 0.5), favouring a stable series", None, None, 1)


def histories(n_states: int, order: int) -> Int[np.ndarray, "order+1 history"]:
    """The states in each history: the present one, then that at each lag."""
    return np.indices([n_states] * (order + 1)).reshape(order + 1, -1)


def can_autoregress(family: Family) -> bool:
    """Whether the family is one of single real numbers that ``loc`` shifts."""
    if family.arguments.get("loc") is not LOCATION:
        return False
    return family.possible is None or bool(family.possible(np.array([-1e9, 1e9])).all())


@dataclass(frozen=True, eq=False, kw_only=True)
class Autoregressive(Family):
    """``base``, with a further argument ``ar``: a coefficient for each of ``order`` lags."""

    base: Family
    order: int

    @classmethod
    def of(cls, base: Family, order: int) -> "Autoregressive":
        own = {each.name: getattr(base, each.name) for each in fields(Family)}
        own["arguments"] = {**base.arguments, "ar": AR}
        return cls(**own, base=base, order=order)

    def distribution(self, arguments: Values) -> dist.Distribution:
        """The base family about ``loc``, to which `given_past` has added the lags' terms."""
        return self.base.distribution({name: arguments[name] for name in self.base.arguments})

    def axes(self, argument: str) -> tuple[str, ...]:
        return ("lag",) * (argument == "ar")

    def labels(self, axis: str, profile: Profile) -> tuple[Hashable, ...]:
        return tuple(range(1, self.order + 1))

    def typical(self, center: np.ndarray, sd: np.ndarray, variance: np.ndarray) -> Values:
        return self.base.typical(center, sd, variance)

    def guess(
        self,
        y: Observations,
        weights: Float[np.ndarray, "row label"],
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        """Rough arguments. States or lags may explain persistence, so starts try both."""
        seen = ~np.isnan(y[:, 0])
        pooled = np.linalg.lstsq(given[PAST][seen] - profile.center, y[seen, 0] - profile.center)[0]
        share = 0 if rng is None else rng.choice([0, 0.5, 1])
        ar = np.tile(share * pooled, (weights.shape[1], 1))
        return self.base.guess(y, weights, given, profile, rng) | {"ar": ar}

    def given_past(
        self, arguments: Values, past_locs: Sequence[Float[Array, "#row state"]], past: Array
    ) -> Values:
        """The arguments ``[row or 1, history]``. A NaN in ``past`` is no deviation."""
        now, *before = histories(arguments["ar"].shape[1], self.order)
        own = {name: arguments[name][:, now] for name in self.base.arguments}
        for lag, (loc, state) in enumerate(zip(past_locs, before, strict=True)):
            y = past[:, lag, None]
            deviations = jnp.where(jnp.isnan(y), 0, jnp.nan_to_num(y) - loc)
            own["loc"] += arguments["ar"][:, now, lag] * deviations[:, state]
        return own


def has_whole_past(
    y: Float[np.ndarray, "row 1"], steps: Int[np.ndarray, " row"], order: int
) -> bool:
    """Whether some sorted row is observed, as are the ``order`` before it in its sequence."""
    rows = np.arange(len(y))
    last_missing = np.maximum.accumulate(np.where(np.isnan(y[:, 0]), rows, -1))
    return bool(((steps >= order) & (rows - last_missing > order)).any())


def past_of(
    y: Float[np.ndarray, "row 1"],
    design: Float[np.ndarray, "row term"] | None,
    steps: Int[np.ndarray, " row"],
    order: int,
) -> Values:
    """The ``order`` observations before each sorted row, and their rows of the ``design``.

    Each row is ``steps`` into its sequence. An observation before the sequence's start is NaN.
    """
    lags = np.arange(1, order + 1)
    earlier = np.maximum(np.arange(len(y))[:, None] - lags, 0)
    past = {PAST: np.where(steps[:, None] < lags, np.nan, y[earlier, 0])}
    return past if design is None else past | {PAST_TERMS: design[earlier].reshape(len(y), -1)}
