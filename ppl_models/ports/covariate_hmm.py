"""``fit_covariate_sequence_hmm`` of the R package gp3sequences."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import n_free
from ppl_models.core.parameters.priors import Ridge
from ppl_models.hmm.fit import HMMFit
from ppl_models.hmm.model import HMM
from ppl_models.hmm.results import queries
from ppl_models.regression.predictor import DesignRows
from ppl_models.tables import columns, containers, labels


def fit_covariate_sequence_hmm(
    data: Any,
    n_states: int,
    initial_covariate_cols: str | Sequence[str] | None = None,
    transition_covariate_cols: str | Sequence[str] | None = None,
    sequence_id_col: str = "sequence_id",
    order_col: str = "sequence_order",
    state_col: str = "state",
    symbol_levels: Sequence[Hashable] | None = None,
    state_names: Sequence[Hashable] | None = None,
    emission_probs: Any = None,
    max_iter: int = 100,
    inner_maxit: int = 100,
    tolerance: float = 1e-6,
    pseudocount: float = 1e-6,
    ridge: float = 1e-6,
    seed: int = 1,
    keep_posteriors: bool = False,
    *,
    initial_coefficients: Any = None,
    transition_coefficients: Any = None,
) -> "CovariateSequenceHMM":
    """Fit a categorical HMM whose initial and transition probabilities depend on covariates.

    Parameters
    ----------
    data, sequence_id_col, order_col, state_col
        One row per step, and its columns; ``state_col`` holds the observed symbol.
    n_states, state_names, symbol_levels
        By default states are ``latent_1``, ``latent_2``, ... and symbols are sorted.
    initial_covariate_cols, transition_covariate_cols
        Numeric columns, the first kind constant within each sequence.
    emission_probs, initial_coefficients, transition_coefficients
        Starting values, laid out as in the result. Given any, plain EM runs from that one start,
        with zeros for coefficients left out. Given none, many starts are tried.
    max_iter, tolerance, inner_maxit
        EM's cap and relative tolerance, and the most Newton steps in one M-step.
    pseudocount, ridge
        Added to each expected emission count; and the precision of a normal prior on each
        standardised coefficient, intercepts included.
    keep_posteriors
        Keep each sequence's smoothed state probabilities.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> panel = ppl.datasets.simulate_panel().data
    >>> result = ppl.ports.fit_covariate_sequence_hmm(
    ...     panel, 2, None, "reward", "subject", "trial", "answer", max_iter=1000
    ... )
    >>> result.transition_coefficients["latent_1"].index.tolist()
    ['(Intercept)', 'reward']
    """
    call = {name: value for name, value in locals().items() if name != "data"}
    require_count("n_states", n_states)
    names = (
        [f"latent_{i + 1}" for i in range(n_states)] if state_names is None else list(state_names)
    )
    if len(names) != n_states:
        raise DataError(f"state_names has {len(names)} names for {n_states} states.")
    if not (pseudocount >= 0 and ridge >= 0):
        raise DataError("pseudocount and ridge must be zero or more.")
    covariates = [
        [] if cols is None else [cols] if isinstance(cols, str) else list(cols)
        for cols in (initial_covariate_cols, transition_covariate_cols)
    ]
    data = containers.to_pandas(data)
    frame = columns.select(
        data, [sequence_id_col, order_col, state_col, *covariates[0], *covariates[1]]
    )
    for name in {*covariates[0], *covariates[1]}:
        frame[name] = columns.numbers(frame[name])
    symbols = labels.labels_of(frame[state_col]) if symbol_levels is None else tuple(symbol_levels)
    frame[state_col] = labels.declared_as(frame[state_col], symbols)

    coefficient_prior = Ridge(np.asarray(ridge**-0.5)) if ridge else "flat"
    formulas = [" + ".join(["1", *(f"`{name}`" for name in cols)]) for cols in covariates]
    emission_prior = (
        dist.Dirichlet(np.full(len(symbols), 1 + pseudocount), validate_args=False)
        if pseudocount
        else "flat"
    )
    priors = {
        "initial_coef": coefficient_prior,
        "transition_coef": coefficient_prior,
        f"{state_col}_probs": emission_prior,
    }
    model = HMM(
        names,
        {state_col: "categorical"},
        initial=formulas[0],
        transition=formulas[1],
        sequence=sequence_id_col,
        order=order_col,
        gaps="ignore",
        priors=priors,
    )
    problem, init = model.bind(frame), None
    if any(
        start is not None
        for start in (emission_probs, initial_coefficients, transition_coefficients)
    ):
        init = {} if emission_probs is None else {f"{state_col}_probs": emission_probs}
        if isinstance(transition_coefficients, dict):
            transition_coefficients = [transition_coefficients[name] for name in names]
        for name, start in (
            ("initial_coef", initial_coefficients),
            ("transition_coef", transition_coefficients),
        ):
            start = problem.layout.array(name, 0 if start is None else np.asarray(start))
            init[name] = problem.parameters[name].reported(start)  # type: ignore[attr-defined]
    fit = model.fit_bound(
        problem,
        "em",
        seed,
        None,
        init=init,
        max_iter=max_iter,
        tol=tolerance,
        newton_steps=inner_maxit,
        accelerate=init is None,
    )
    table = containers.read(data)[0].copy(deep=False)
    return CovariateSequenceHMM(fit, covariates[0], covariates[1], call, table)


@dataclass(frozen=True, eq=False, repr=False)
class CovariateSequenceHMM:
    """The result under gp3sequences' names.

    Coefficients are of standardised covariates, with the last state as the reference. Sequences are
    in order of their ids. ``training_observations`` numbers symbols from 1, and 0 is missing.
    """

    fit: HMMFit
    initial_covariate_cols: list[str]
    transition_covariate_cols: list[str]
    call: dict[str, Any]
    _data: pd.DataFrame

    def __repr__(self) -> str:
        return repr(self.fit)

    def _terms(self, kind: str) -> list[str]:
        return ["(Intercept)", *getattr(self, f"{kind}_covariate_cols")]

    def _coefficients(self, kind: str) -> np.ndarray:
        name = f"{kind}_coef"
        standardised = self.fit.bound.parameters[name].standardised(self.fit.values[name])  # type: ignore[attr-defined]
        return standardised - standardised[..., -1:]

    def _by_sequence(self, values: Any, dropped: int = 0) -> dict[Hashable, Any]:
        """Sorted rows, split by sequence. Each sequence lacks ``dropped`` of its rows."""
        lengths = self.fit.bound.sequences.lengths - dropped
        rows = values.iloc if isinstance(values, pd.DataFrame) else values
        return {
            key: rows[end - length : end]
            for key, end, length in zip(self.sequence_ids, np.cumsum(lengths), lengths, strict=True)
        }

    def _moment(self, kind: str, which: str) -> pd.Series:
        """The ``"center"`` or the ``"scale"`` of each initial or transition covariate."""
        return pd.Series(
            getattr(self.fit.bound.encoding.designs[kind], which), self._terms(kind)
        ).iloc[1:]

    def _design(self, kind: str, rows: np.ndarray) -> pd.DataFrame:
        sorted_rows = self.fit.bound.rows
        covariates = sorted_rows.initial if kind == "initial" else sorted_rows.moves
        assert covariates is not None and isinstance(covariates.distinct, DesignRows)
        return pd.DataFrame(
            covariates.distinct.terms[covariates.codes], self._data.index[rows], self._terms(kind)
        )

    @property
    def state_names(self) -> list[Hashable]:
        """The states' names, in the order of every table."""
        return list(self.fit.model.state_labels)

    @property
    def symbol_names(self) -> list[Hashable]:
        """The observed symbols, in the order of `emission_probs`."""
        return list(self.fit.bound.encoding.profiles[0].symbols)

    @property
    def columns(self) -> dict[str, str]:
        """The names of the data's sequence, order and symbol columns."""
        return {name: self.call[f"{name}_col"] for name in ("sequence_id", "order", "state")}

    @property
    def initial_coefficients(self) -> pd.DataFrame:
        """The logit coefficients of the first state, ``(term, state)``."""
        return pd.DataFrame(self._coefficients("initial"), self._terms("initial"), self.state_names)

    @property
    def transition_coefficients(self) -> dict[Hashable, pd.DataFrame]:
        """For each origin, the logit coefficients of the next state, ``(term, state)``."""
        tables = zip(self.state_names, self._coefficients("transition"), strict=True)
        return {
            origin: pd.DataFrame(table, self._terms("transition"), self.state_names)
            for origin, table in tables
        }

    @property
    def emission_probs(self) -> pd.DataFrame:
        """Each state's probabilities of the symbols, ``(state, symbol)``."""
        return pd.DataFrame(
            self.fit.values[f"{self.columns['state']}_probs"], self.state_names, self.symbol_names
        )

    @property
    def sequence_ids(self) -> list[Hashable]:
        """The sequences' ids, sorted."""
        return self.fit.bound.sequences.ids.tolist()

    @cached_property
    def sequence_log_likelihoods(self) -> pd.Series:
        """The log-likelihood of each sequence."""
        return self.fit.score_sequences()

    @property
    def log_likelihood_history(self) -> np.ndarray:
        """The log-likelihood before each update, except that the last entry is the final value."""
        assert self.fit.report is not None and self.fit.report.log_likelihoods is not None
        return np.delete(self.fit.report.log_likelihoods, -2)

    @cached_property
    def optimizer_convergence(self) -> list[int]:
        """For the initial model and each origin: 0 if a further M-step converges, else 1."""
        return (
            (~queries.m_step_converges(self.fit.bound, self.fit.values, self.call["inner_maxit"]))
            .astype(int)
            .tolist()
        )

    tolerance = property(lambda self: self.call["tolerance"])
    pseudocount = property(lambda self: self.call["pseudocount"])
    ridge = property(lambda self: self.call["ridge"])
    seed = property(lambda self: self.call["seed"])
    log_likelihood = property(lambda self: self.fit.log_likelihood)
    iterations = property(lambda self: self.fit.n_iter)
    converged = property(lambda self: self.fit.converged)
    # The R package counts every free parameter, whether or not the data bears on it.
    n_parameters = property(lambda self: n_free(self.fit.bound.parameters))
    n_observations = property(lambda self: self.fit.n_observations)
    aic = property(lambda self: 2 * self.n_parameters - 2 * self.log_likelihood)
    bic = property(
        lambda self: self.n_parameters * np.log(self.fit.n_observations) - 2 * self.log_likelihood
    )
    initial_center = property(lambda self: self._moment("initial", "center"))
    initial_scale = property(lambda self: self._moment("initial", "scale"))
    transition_center = property(lambda self: self._moment("transition", "center"))
    transition_scale = property(lambda self: self._moment("transition", "scale"))

    @cached_property
    def training_data(self) -> pd.DataFrame:
        """The data, sorted, with each row's original position counted from 1."""
        rows = self.fit.bound.sequences.rows
        return self._data.iloc[rows].assign(**{".gp3_adv_original_row": rows + 1})

    @cached_property
    def training_observations(self) -> dict[Hashable, np.ndarray]:
        """Each sequence's symbols, numbered from 1, with 0 for a missing one."""
        return self._by_sequence(np.nan_to_num(self.fit.bound.rows.y[0] + 1).astype(int))

    @cached_property
    def training_orders(self) -> dict[Hashable, np.ndarray]:
        """Each sequence's values of the order column."""
        problem = self.fit.bound
        return self._by_sequence(
            problem.training_data[self.columns["order"]].to_numpy()[problem.sequences.rows]
        )

    @cached_property
    def training_initial_design(self) -> pd.DataFrame:
        """The standardised design matrix of the first state, with a row for each sequence."""
        sequences = self.fit.bound.sequences
        return self._design("initial", sequences.rows[sequences.starts])

    @cached_property
    def training_transition_design(self) -> dict[Hashable, pd.DataFrame]:
        """Each sequence's standardised design matrix, with a row for each step but the last."""
        return self._by_sequence(
            self._design("transition", self.fit.bound.sequences.leaving), dropped=1
        )

    @cached_property
    def posteriors(self) -> dict[Hashable, pd.DataFrame] | None:
        """Each sequence's smoothed state probabilities, or None without ``keep_posteriors``."""
        if not self.call["keep_posteriors"]:
            return None
        return self._by_sequence(self.fit.state_probabilities().iloc[self.fit.bound.sequences.rows])
