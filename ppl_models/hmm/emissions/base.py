"""What the hidden Markov model asks of an emission family."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core import columns
from ppl_models.core.codec import storable
from ppl_models.core.parameters import Parameter, Values
from ppl_models.core.parameters.priors import Prior
from ppl_models.hmm.kernel import Term


@storable("profile")
@dataclass(frozen=True)
class Profile:
    """What the training data says about a column: its symbols, or its place, size and rounding."""

    symbols: tuple[Hashable, ...] = ()
    center: float = 0.0
    spread: float = 1.0
    resolution: float = 0.0


class Emission:
    """A family of distributions with one member per state.

    ``values`` are keyed by the NumPyro distribution's argument names, with states on the first
    axis. Observations ``y`` are floats, with NaN where they are missing.
    """

    arguments: tuple[str, ...]
    weak_priors: tuple[str, ...]
    is_discrete = False

    def distribution(self, values: Values) -> dist.Distribution:
        raise NotImplementedError

    def parameter(
        self, argument: str, name: str, prior: Prior, fixed: np.ndarray, profile: Profile
    ) -> Parameter:
        raise NotImplementedError

    def term(self, values: Values, anchor: Values, y: Float[Array, "step lane"]) -> Term:
        """The log density as a kernel term.

        With ``anchor`` held still, the density must be linear in the term's values. The gradient is
        then a sufficient statistic, and its product with the term's values is EM's objective.
        """
        raise NotImplementedError

    def maximum(
        self, values: Values, statistics: Any, parameters: dict[str, Parameter]
    ) -> tuple[Values, bool]:
        """A closed-form step from the gradient, and whether it is already the exact M-step."""
        return values, False

    def guess(
        self,
        y: Float[np.ndarray, " row"],
        weights: Float[np.ndarray, "row state"],
        profile: Profile,
    ) -> Values:
        """Rough values for states that own the rows in these proportions; ``y`` has no NaN."""
        raise NotImplementedError

    def profile(self, column: pd.Series | None, table: Any) -> Profile:
        """Learn from the training column, and from a fixed or known parameter, where
        there is one.
        """
        y = np.zeros(0) if column is None else columns.numbers(column)
        y = np.sort(y[~np.isnan(y)])
        if not len(y):
            return Profile()
        gaps = np.diff(y)
        if not gaps.any():
            return Profile(center=float(y[0]), spread=float(abs(y[0])) or 1.0)
        # Without ties there is no sign that the values were rounded.
        return Profile(
            (), float(y.mean()), float(y.std()), 0.0 if gaps.all() else float(gaps[gaps > 0].min())
        )

    def read(self, column: pd.Series, profile: Profile) -> Float[np.ndarray, " row"]:
        return columns.numbers(column)

    def write(self, y: Float[np.ndarray, " row"], profile: Profile) -> Any:
        """The inverse of `read`."""
        return y.astype(np.int64) if self.is_discrete else y

    def features(
        self, y: Float[np.ndarray, " row"], profile: Profile
    ) -> Float[np.ndarray, "row feature"]:
        """Numbers of about unit scale on which to cluster rows for a start; zero where missing."""
        return np.nan_to_num((y - profile.center) / profile.spread)[:, None]

    def sort_keys(self, values: Values, profile: Profile) -> list[Float[np.ndarray, " state"]]:
        """Scale-free numbers that put the states in order, the first deciding."""
        raise NotImplementedError

    def log_density(self, values: Values, y: Float[Array, " *cell"]) -> Float[Array, "*cell state"]:
        """The textbook form, by NumPyro's own distribution; zero where ``y`` is missing."""
        family, missing = self.distribution(values), jnp.isnan(y)[..., None]
        y = jnp.where(missing, family.support.feasible_like(y[..., None]), y[..., None])
        return jnp.where(missing, 0, family.log_prob(y.astype(int) if self.is_discrete else y))

    def sample(self, values: Values, path: Array, key: Array) -> Float[Array, " *cell"]:
        return (
            self.distribution({name: value[path] for name, value in values.items()})
            .sample(key)
            .astype(float)
        )
