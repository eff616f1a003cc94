"""What users ask of a fitted hidden Markov model about rows and sequences.

Questions about the transitions alone are answered by its base, `results.dynamics_fit`.
"""

from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.core.errors import (
    DataError,
    require_count,
    require_known,
    require_probability,
    require_room,
)
from ppl_models.core.limits import MAX_SIMULATED
from ppl_models.execution.mapping import count_draws, one_draw, take_draws
from ppl_models.hmm.problem import BoundHMM
from ppl_models.hmm.results import forecasts, plots, queries
from ppl_models.hmm.results.checks import sequence_log_likelihoods
from ppl_models.hmm.results.dynamics_fit import DynamicsFit
from ppl_models.hmm.results.residuals import pseudo_residuals
from ppl_models.hmm.results.simulated_data import simulate_like
from ppl_models.hmm.results.streaming import Filter
from ppl_models.inference.engines import random_state
from ppl_models.regression.formulas import Design
from ppl_models.results import lazy, subjects


def _no_sequences(fit: Any) -> pd.Index:
    names = fit.model.key_columns
    if len(names) > 1:
        return pd.MultiIndex.from_arrays([[]] * len(names), names=names)
    return pd.Index([], int, name=fit.model.sequence)


def _no_shares(fit: Any, *_: Any) -> pd.DataFrame:
    clusters = pd.RangeIndex(fit.model.n_clusters, name="cluster")
    return pd.DataFrame(index=_no_sequences(fit), columns=clusters, dtype=float)


@storable("hmm_fit")
class HMMFit(DynamicsFit[BoundHMM]):
    """A fitted `HMM`.

    Methods take new data, or by default the training data, and per-row results keep its index and
    row order. On a posterior they average over the draws, or over ``draws`` evenly spaced ones.
    Intervals are equal-tailed and hold ``prob``.
    """

    plot_states = plots.plot_states
    plot_sequences = plots.plot_sequences
    plot_trellis = plots.plot_trellis
    plot_transitions = plots.plot_transitions
    plot_effects = plots.plot_effects
    plot_occupancy = plots.plot_occupancy
    plot_emissions = plots.plot_emissions
    plot_residuals = plots.plot_residuals

    @property
    def _designs(self) -> dict[str, Design]:
        return self.bound.encoding.designs

    def _formula_rows(self, prefix: str) -> pd.DataFrame:
        return self.bound.reader.rows_for(prefix, self.model.formulas[prefix])

    def _states(self, name: str | None = "state") -> pd.Index:
        return pd.Index(self.model.state_labels, name=name, tupleize_cols=False)

    @lazy.per_row(lambda fit, *_: pd.Series(fit._states().array[:0], name="state"))
    def decode(
        self, data: Any = None, method: str = "viterbi", *, draws: int | None = None
    ) -> pd.Series:
        """The hidden state of each row.

        ``"viterbi"`` gives the most probable whole path; on a posterior, the path whose
        log-probability is highest on average. ``"posterior"`` gives each row's most probable state,
        which makes fewer errors but may contain moves that the model rules out.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.HMM(["low", "high"], "normal").with_params(
        ...     initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]], y_loc=[0, 4], y_scale=1
        ... )
        >>> known.decode([0.2, -0.4, 3.8, 4.1]).tolist()
        ['low', 'low', 'high', 'high']
        """
        require_known("decoding method", method, ("viterbi", "posterior"))
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        codes = (
            queries.viterbi(bound, sample)
            if method == "viterbi"
            else queries.probabilities(bound, sample, "smoothed").argmax(1)
        )
        states = self._states()
        is_numbered = states.dtype == codes.dtype and states.equals(pd.RangeIndex(len(states)))
        labels = codes if is_numbered else states.array.take(codes)
        return pd.Series(labels, bound.training_data.index, name="state", copy=False)

    @lazy.per_row(lambda fit, *_: pd.DataFrame(columns=fit._states(), dtype=float))
    def state_probabilities(
        self, data: Any = None, kind: str = "smoothed", *, draws: int | None = None
    ) -> pd.DataFrame:
        """Each row's state probabilities.

        ``"smoothed"`` ones are given the whole sequence, ``"filtered"`` ones its rows up to that
        one, and ``"predicted"`` ones only the rows before it.
        """
        require_known("kind", kind, ("smoothed", "filtered", "predicted"))
        if kind == "predicted" and self.model.exact_states:
            raise DataError(
                "With exact=, a row's very time may give its state away. Use forecast(time=)."
            )
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        probabilities = queries.probabilities(bound, sample, kind)
        return pd.DataFrame(probabilities, bound.training_data.index, self._states(), copy=False)

    def filter(self, data: Any = None, *, draws: int | None = None) -> Filter:
        """A filter whose ``update(rows)`` gives the state probabilities of rows as they arrive.

        It has seen only ``data``, and by default nothing. Its time and memory for a row do not
        grow with the rows before. The parameters stay as they were fitted.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.HMM(["low", "high"], "normal").with_params(
        ...     initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]], y_loc=[0, 4], y_scale=1
        ... )
        >>> stream = known.filter([0.2, -0.4])
        >>> stream.update(2.0).round(2).values.tolist()
        [[0.9, 0.1]]
        """
        stream = Filter(self.bound, self._sample(draws))
        if data is not None:
            stream.update(data)
        return stream

    def sample_paths(self, data: Any = None, n: int = 100, *, seed: int | None = 0) -> pd.DataFrame:
        """``n`` whole paths from their posterior, one per column, each under one parameter draw.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> rolls, truth, _ = ppl.datasets.simulate_casino()
        >>> truth.sample_paths(rolls, 5).shape
        (300, 5)
        """
        require_count("n", n)
        bound, sample, _ = subjects.adapt(self, data, self._sample(n))
        size = int(n) * len(bound.sequences.rows)
        require_room("Paths x steps", size, MAX_SIMULATED, "Draw fewer paths at a time.")
        repeated = take_draws(sample, np.arange(n) % count_draws(sample))
        codes = queries.sample_paths(bound, repeated, random_state(seed).integers(2**31, size=n))
        return pd.DataFrame(
            self._states().to_numpy()[codes], bound.training_data.index
        ).rename_axis(columns="path")

    @lazy.summed
    def score(self, data: Any = None) -> float:
        """The log-likelihood of ``data`` at `params`; new subjects' effects are integrated out."""
        return subjects.score(self, data)

    @lazy.per_row(lambda *_: pd.Series(dtype=float, name="log_density"))
    def score_samples(self, data: Any = None, *, draws: int | None = None) -> pd.Series:
        """The log density of each row given the earlier ones; on a posterior, the predictive one.

        It is 0 for a row with nothing observed, and takes no account of ``weights``.
        """
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        densities = queries.row_log_densities(bound, sample)
        return pd.Series(densities, bound.training_data.index, name="log_density")

    @lazy.per_group(lambda fit, *_: pd.Series([], _no_sequences(fit), float, "log_likelihood"))
    def score_sequences(self, data: Any = None) -> pd.Series:
        """The log-likelihood of each sequence at `params`, given its subject's effects."""
        bound, values, _ = subjects.adapt(self, data, one_draw(self.values))
        ids = bound.sequences.ids.rename(self.model.sequence)
        return pd.Series(sequence_log_likelihoods(bound, values)[0], ids, name="log_likelihood")

    def residuals(
        self,
        data: Any = None,
        kind: str = "forecast",
        *,
        seed: int | None = 0,
        draws: int | None = None,
    ) -> pd.DataFrame:
        """Pseudo-residuals of each observed column, standard normal if the model is right.

        ``"forecast"`` residuals condition on the earlier rows, and are also independent.
        ``"ordinary"`` ones condition on all other rows, and single out outliers. Those of discrete
        observations are randomised.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> panel, truth, _ = ppl.datasets.simulate_panel()
        >>> truth.residuals(panel).std().round(1).tolist()
        [1.0, 1.0]
        """
        require_known("kind", kind, ("forecast", "ordinary"))
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        values = pseudo_residuals(bound, sample, random_state(seed), ordinary=kind == "ordinary")
        return pd.DataFrame(values, bound.training_data.index, self.model.observed_columns)

    def forecast(
        self,
        data: Any = None,
        horizon: int = 1,
        *,
        time: Any = None,
        future: Any = None,
        prob: float = 0.89,
        seed: int | None = 0,
        draws: int | None = 1000,
    ) -> pd.DataFrame:
        """Each sequence, 1 to ``horizon`` steps past its end.

        The columns are each state's probability, and for each observed column its mean, lower and
        upper limit, or its symbols' probabilities. ``future`` holds the covariates of those steps,
        for each sequence or for all; one that is constant within sequences may be left out.

        In continuous time a step is one unit of time. For any other span past each sequence's last
        row, or a list of them, give ``time``; or give ``future`` a column of the times themselves.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> rolls, truth, _ = ppl.datasets.simulate_casino()
        >>> round(float(truth.forecast(rolls, 100)["state_loaded"].iloc[-1]), 3)
        0.333
        """
        require_count("horizon", horizon)
        require_probability("prob", prob)
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        ahead = forecasts.steps_ahead(bound, horizon, time)
        return forecasts.forecast(bound, sample, ahead, future, prob, random_state(seed))

    def simulate(
        self,
        data: Any = None,
        *,
        n_sequences: int = 1,
        length: int | None = None,
        seed: int | None = 0,
        states: bool = False,
    ) -> Any:
        """New observations, from `params` or from one random draw of a posterior.

        Where a symbol or a state ends the sequences, as a death does, nothing follows it. Sequences
        that have observations end as those do, and others stop wherever the event falls. With
        ``exact`` states, those others are visited at the times of their rows, and each entry adds
        a row at its very time.

        Parameters
        ----------
        data : optional
            Gives the sequences and covariates, and the shape of the result. Its observed columns
            are replaced, and need not exist. The default is the training data.
        n_sequences, length : int
            Instead of ``data``, for a model without covariates.
        states : bool
            Add the simulated path as the column ``"hidden_state"``, with an underscore after it
            if the data has one of that name.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.HMM(2, {"y": "normal"}, sequence="id").with_params(
        ...     initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]], y_loc=[0, 4], y_scale=1
        ... )
        >>> known.simulate(n_sequences=3, length=50).shape
        (150, 2)
        """
        return simulate_like(
            self.bound,
            self._sample(None),
            data,
            n_sequences,
            length,
            random_state(seed),
            states,
            is_fitted=self.report is not None,
        )


@storable("hmm_mixture_fit")
class HMMMixtureFit(HMMFit):
    """A fitted `HMMMixture`, which also says to which cluster each sequence belongs."""

    @lazy.per_group(_no_shares)
    def predict_proba(self, data: Any = None, *, draws: int | None = None) -> pd.DataFrame:
        """Each sequence's probability of each cluster."""
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        sequences = bound.sequences
        first = queries.probabilities(bound, sample, "smoothed")[sequences.rows[sequences.starts]]
        shares = first.reshape(len(first), self.model.n_clusters, -1).sum(-1)
        return pd.DataFrame(shares, sequences.ids.rename(self.model.sequence)).rename_axis(
            columns="cluster"
        )

    @lazy.per_group(lambda fit, *_: pd.Series([], _no_sequences(fit), int, "cluster"))
    def predict(self, data: Any = None, *, draws: int | None = None) -> pd.Series:
        """Each sequence's most probable cluster."""
        return self.predict_proba(data, draws=draws).idxmax(axis=1).rename("cluster")
