"""Transition matrices at chosen covariates, and what follows from them in the long run."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float
from scipy.sparse.csgraph import connected_components

from ppl_models.core.errors import DataError, listed
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.mapping import mean_over_draws, over_draws
from ppl_models.hmm import transitions
from ppl_models.hmm.continuous.rates import Rates, generator_of
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.regression.formulas import variables
from ppl_models.regression.predictor import DesignRows
from ppl_models.results.subjects import codes_or_typical
from ppl_models.tables import columns, containers

type Matrices = Float[np.ndarray, "draw row state state"]


def _matrices(
    values: Values,
    chain: transitions.Transition,
    parameters: Mapping[str, Parameter],
    rows: DesignRows,
) -> Float[Array, "row state state"]:
    return jnp.exp(chain.log_matrices(values, parameters, rows))


def _generators(
    values: Values, rates: Rates, parameters: Mapping[str, Parameter], rows: DesignRows
) -> Float[Array, "row state state"]:
    return rates.generators(values, parameters, rows)


def _initial(
    values: Values,
    chain: transitions.Transition,
    parameters: Mapping[str, Parameter],
    rows: DesignRows | None,
) -> Float[Array, "#row state"]:
    return jnp.exp(chain.log_initial(values, parameters, rows))


class CovariateRows:
    """Rows of covariates at which to look at the chain. An unknown subject is a typical one.

    With ``with_initial``, the rows also hold the covariates of the first state.
    """

    def __init__(self, bound: BoundSequences, newdata: Any, *, with_initial: bool = False) -> None:
        chain, designs = bound.model.chain, bound.encoding.designs
        self.bound, design = bound, designs.get(chain.moves.name)
        self.n_states, self.is_continuous = bound.model.n_states, chain.rates is not None
        self.has_newdata = newdata is not None
        self._rows: DesignRows | None = None
        needed = covariates_of(bound, with_initial=with_initial)
        if newdata is None and needed:
            raise DataError(
                f"The answer depends on {listed(needed)}: pass a DataFrame with the values to use."
            )
        if isinstance(newdata, dict) and not any(map(np.ndim, newdata.values())):
            newdata = pd.DataFrame(newdata, [0])
        frame = pd.DataFrame(index=[0]) if newdata is None else containers.read(newdata)[0]
        self.covariates = columns.select(frame, needed)
        if design is not None:
            subject = bound.model.formulas[chain.moves.name].subject
            codes = codes_or_typical(frame, subject, bound.encoding.subjects)
            self._rows = DesignRows(design.matrix(self.covariates), codes)

    def matrices(self, draws: Values, *, averaged: bool = False) -> Matrices:
        """In discrete time, the matrix at each row: under each draw, or ``averaged`` over them."""
        bound, chain = self.bound, self.bound.model.chain
        if self._rows is None:
            matrices = draws[chain.moves.name]
            matrices = matrices.mean(0, keepdims=True) if averaged else matrices
            return np.repeat(matrices[:, None], len(self.covariates), 1)
        arguments = _matrices, draws, bound.parameters, self._rows
        if averaged:
            return mean_over_draws(*arguments, static=(chain,))[None]
        return over_draws(*arguments, static=(chain,))

    def generators(self, draws: Values) -> Matrices:
        """In continuous time, the rates at each row, with a diagonal that makes rows sum to 0."""
        bound, rates = self.bound, self.bound.model.chain.moves
        if self._rows is None:
            return np.repeat(generator_of(draws[rates.name])[:, None], len(self.covariates), 1)
        return over_draws(_generators, draws, bound.parameters, self._rows, static=(rates,))

    def initial(self, draws: Values) -> Float[np.ndarray, "draw #row state"]:
        """The probabilities of the first state. It needs ``with_initial``."""
        bound, chain = self.bound, self.bound.model.chain
        design = bound.encoding.designs.get("initial")
        if chain.initial and design is None:
            return draws[chain.initial.name][:, None]
        rows = DesignRows(design.matrix(self.covariates)) if design else self._rows
        return over_draws(_initial, draws, bound.parameters, rows, static=(chain,))

    def long_run_shares(self, draws: Values) -> Float[np.ndarray, "draw row state"]:
        """The `stationary` share of time in each state."""
        if self.is_continuous:
            return stationary(
                transitions.uniformised(self.generators(draws)), self.bound.model.n_clusters
            )
        n_clusters = self.bound.model.n_clusters
        shares = stationary(self.matrices(draws), n_clusters) * self._rows_per_move(draws)
        within = shares.reshape(*shares.shape[:2], n_clusters, -1)
        return (within / within.sum(-1, keepdims=True)).reshape(shares.shape)

    def _rows_per_move(self, draws: Values) -> Float[np.ndarray, "draw 1 state"] | float:
        dwell = self.bound.model.chain.dwell
        return 1 + draws[dwell.mean][:, None] if dwell else 1.0

    def mean_stays(self, draws: Values) -> Float[np.ndarray, "draw row state"]:
        moves = self.generators(draws) if self.is_continuous else self.matrices(draws)
        return dwell_times(moves) * self._rows_per_move(draws)


def covariates_of(bound: BoundSequences, *, with_initial: bool = False) -> tuple[str, ...]:
    """Return the columns that the moves read, and the first state's if ``with_initial``."""
    prefixes, designs = (
        (bound.model.chain.moves.name, *["initial"] * with_initial),
        bound.encoding.designs,
    )
    return tuple(
        dict.fromkeys(
            name
            for prefix in prefixes
            if prefix in designs
            for name in variables(designs[prefix].formula)
        )
    )


def stationary(matrices: Matrices, n_clusters: int) -> Float[np.ndarray, "draw row state"]:
    """Within each cluster of a mixture, the share of time that the chain spends in each state."""
    possible = matrices.max((0, 1)) > 0
    count, group = connected_components(possible, connection="strong")
    if count - len(set(group[(possible & (group[:, None] != group)).any(1)])) > n_clusters:
        raise DataError(
            "The chain has several sets of states that it never leaves, so where it ends up "
            "depends on where it starts."
        )
    cluster = np.arange(len(possible)) // (len(possible) // n_clusters)
    return transitions.stationary(matrices, cluster[:, None] == cluster)


def dwell_times(matrices: Matrices) -> Float[np.ndarray, "draw row state"]:
    """The mean length of a visit, from probabilities or rates; infinite for an absorbing state."""
    with np.errstate(divide="ignore"):
        return 1 / (matrices * (1 - np.eye(matrices.shape[-1]))).sum(-1)
