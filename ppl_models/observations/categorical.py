"""Symbols from a finite set."""

from collections.abc import Hashable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import safe_log
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Simplex, Values
from ppl_models.core.parameters.shared import pooled, unshared
from ppl_models.core.parameters.specification import axis_labels
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import Profile
from ppl_models.observations.family import Family
from ppl_models.tables import labels

MAX_SYMBOLS = 100_000
_MOST_FEATURES = 64


class Symbolic(Family):
    """A family of symbols, coded by their positions. `mean` gives their probabilities."""

    is_symbolic = True

    def read(
        self, named: list[pd.Series], given: Values, symbols: tuple[Hashable, ...]
    ) -> np.ndarray:
        codes = labels.codes_of(named[0], symbols)
        return np.where(codes < 0, np.nan, codes)[:, None]

    def write(self, y: np.ndarray, profile: Profile) -> Any:
        return pd.Index(profile.symbols, tupleize_cols=False).array[y.astype(int)]

    def weighted_counts(
        self, y: np.ndarray, weights: np.ndarray, profile: Profile
    ) -> Float[np.ndarray, "label symbol"]:
        """Each label's total weight on each symbol."""
        size = len(profile.symbols)
        codes = np.nan_to_num(y[:, 0], nan=size).astype(int)
        return np.stack([np.bincount(codes, owned, size)[:size] for owned in weights.T])

    def probability_below(self, arguments: Values, y: Array) -> Array:
        probs = self.mean(arguments)
        return (probs * (jnp.arange(probs.shape[-1]) <= y)).sum(-1, keepdims=True)


class Categorical(Symbolic):
    """Unordered symbols, with a row of probabilities for each label."""

    has_closed_form = True

    def distribution(self, arguments: Values) -> dist.Distribution:
        return dist.CategoricalLogits(safe_log(arguments["probs"]), validate_args=False)

    def symbols(
        self, names: tuple[Hashable, ...], column: pd.Series | None, table: Any
    ) -> tuple[Hashable, ...]:
        """The symbols that a fixed or known ``table`` declares, or else the column's own."""
        symbols = () if column is None else labels.labels_of(column)
        declared = (axis_labels(table) or [None])[-1]
        unnamed = declared is None or declared == tuple(range(len(declared)))
        if declared is not None and (
            not unnamed or labels.positions_in(declared, symbols).min(initial=0) >= 0
        ):
            symbols = declared
        elif column is None and np.ndim(table):
            symbols = tuple(range(np.shape(table)[-1]))
        if not 0 < len(symbols) <= MAX_SYMBOLS:
            name = "" if column is None else column.name
            raise DataError(
                f"The categorical column {name!r} has {len(symbols)} symbols, but needs 1 to "
                f"{MAX_SYMBOLS}."
            )
        return symbols

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        return Profile(symbols)

    def features(self, y: np.ndarray, given: Values, profile: Profile) -> np.ndarray:
        return 1.5 * (y % _MOST_FEATURES == np.arange(min(len(profile.symbols), _MOST_FEATURES)))

    def guess(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        counts = self.weighted_counts(y, weights, profile) + 1 / len(profile.symbols)
        return {"probs": counts / counts.sum(1, keepdims=True)}

    def sort_keys(self, packed: Values) -> list[np.ndarray]:
        if packed["probs"].ndim > 2:
            return super().sort_keys({"probs": -packed["probs"]})
        probs = packed["probs"] ** 2
        return [probs @ np.arange(probs.shape[1]), *-probs.T[:_MOST_FEATURES]]

    def mean(self, arguments: Values) -> Array:
        """The mean of each symbol's indicator."""
        return arguments["probs"]

    def statistics(
        self, values: Values, y: Array, weights: Array, *, partly_missing: bool
    ) -> Array:
        """``[symbol, label]`` counts, and a last row for missing values."""
        size = values["probs"].shape[1]
        return jax.ops.segment_sum(weights, jnp.nan_to_num(y[:, 0], nan=size).astype(int), size + 1)

    def maximum(
        self,
        values: Values,
        statistics: Array,
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        probs = parameters["probs"]
        best = cast(Simplex, unshared(probs)).mode(pooled(probs, statistics[:-1].T))
        return {"probs": jnp.broadcast_to(best, probs.shape)}
