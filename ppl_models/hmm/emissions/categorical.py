"""Symbols from a finite set."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from ppl_models.core import columns
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Simplex, Values
from ppl_models.core.parameters.priors import Prior
from ppl_models.core.parameters.specification import axis_labels
from ppl_models.hmm.distribution import safe_log
from ppl_models.hmm.emissions.base import Emission, Profile
from ppl_models.hmm.kernel import Lookup

MAX_SYMBOLS = 100_000
_MOST_FEATURES = 64


class Categorical(Emission):
    arguments = ("probs",)
    weak_priors = ("Dirichlet, one imagined observation per row",)
    is_discrete = True

    def distribution(self, values: Values) -> dist.Distribution:
        return dist.CategoricalLogits(safe_log(values["probs"]), validate_args=False)

    def parameter(
        self, argument: str, name: str, prior: Prior, fixed: np.ndarray, profile: Profile
    ) -> Parameter:
        return Simplex.build(name, prior, fixed)

    def term(self, values: Values, anchor: Values, y: Array) -> Lookup:
        table = safe_log(values["probs"]).T
        return Lookup(jnp.concatenate([table, jnp.zeros_like(table[:1])]), y)

    def maximum(
        self, values: Values, statistics: Any, parameters: dict[str, Parameter]
    ) -> tuple[Values, bool]:
        return {"probs": cast(Simplex, parameters["probs"]).mode(statistics[:-1].T)}, True

    def guess(self, y: np.ndarray, weights: np.ndarray, profile: Profile) -> Values:
        counts = np.stack(
            [np.bincount(y.astype(int), owned, len(profile.symbols)) for owned in weights.T]
        )
        smoothed = counts + 1 / len(profile.symbols)
        return {"probs": smoothed / smoothed.sum(1, keepdims=True)}

    def profile(self, column: pd.Series | None, table: Any) -> Profile:
        symbols = () if column is None else columns.labels_of(column)
        declared = (axis_labels(table) or [None])[-1]
        unnamed = declared is None or declared == tuple(range(len(declared)))
        if declared is not None and (not unnamed or set(symbols) <= set(declared)):
            symbols = declared
        elif column is None and np.ndim(table):
            symbols = tuple(range(np.shape(table)[-1]))
        if not 0 < len(symbols) <= MAX_SYMBOLS:
            name = getattr(column, "name", "")
            raise DataError(
                f"The categorical column {name!r} has {len(symbols)} symbols, but needs 1 to "
                f"{MAX_SYMBOLS}."
            )
        return Profile(symbols)

    def read(self, column: pd.Series, profile: Profile) -> np.ndarray:
        codes = columns.codes_of(column, profile.symbols)
        return np.where(codes < 0, np.nan, codes)

    def write(self, y: np.ndarray, profile: Profile) -> Any:
        return pd.Index(profile.symbols, tupleize_cols=False).array[y.astype(int)]

    def features(self, y: np.ndarray, profile: Profile) -> np.ndarray:
        return 1.5 * (
            (y % _MOST_FEATURES)[:, None] == np.arange(min(len(profile.symbols), _MOST_FEATURES))
        )

    def sort_keys(self, values: Values, profile: Profile) -> list[np.ndarray]:
        probs = values["probs"]
        return [probs @ np.arange(probs.shape[1]), *-probs.T[:_MOST_FEATURES]]
