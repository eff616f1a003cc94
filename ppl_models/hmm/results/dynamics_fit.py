"""What users ask of a fitted chain itself, whatever the rows: its moves, stays and long run."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, take_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results import tabulation
from ppl_models.hmm.results.dynamics import CovariateRows
from ppl_models.hmm.results.occupancy import Course, course_of, read_spans, require_markov
from ppl_models.results.formulas.fit import FormulaFit

if TYPE_CHECKING:
    import xarray as xr

_INTERVAL_DRAWS, _CHUNK = 1000, 64


class DynamicsFit[Bound: BoundSequences](FormulaFit[Bound]):
    """The methods of `HMMFit` that describe the transitions at chosen covariates."""

    def transition_matrix(
        self,
        newdata: Any = None,
        *,
        time: Any = None,
        prob: float | None = None,
        draws: int | None = None,
    ) -> "xr.DataArray | xr.Dataset":
        """Transition probabilities ``(row, from_state, to_state)`` at each row's covariates.

        Parameters
        ----------
        newdata : optional
            Without covariates, it may be left out to get the one matrix.
        time : number, duration or list of them, optional
            The span that the probabilities are over: by default one step, or one unit of continuous
            time. A list adds the dimension ``time``.
        prob : float, optional
            Return a Dataset of the ``estimate``, and the ``lower`` and ``upper`` limits of an
            interval that holds this probability.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.HMM(["alive", "dead"], {}, known="state", time="years")
        >>> known = model.with_params(initial=[1, 0], rate=[[0, 0.1], [0, 0]])
        >>> known.transition_matrix(time=10).values.round(3).tolist()
        [[0.368, 0.632], [0.0, 1.0]]
        """
        setting = CovariateRows(self.bound, newdata)
        if time is not None:
            require_markov(self.bound)
        spans = np.ones((), int) if time is None else read_spans(self.bound, time)
        if time is None and prob is None and not setting.is_continuous:
            table = {"estimate": setting.matrices(self._sample(draws), averaged=True)[0][:, None]}
        else:
            table = self._estimated(Course(setting, spans).matrices, prob, draws)
        return tabulation.by_move(setting, spans, table, "transition" if prob is None else None)

    def rates(
        self, newdata: Any = None, *, prob: float | None = None, draws: int | None = None
    ) -> "xr.DataArray | xr.Dataset":
        """In continuous time, the rates at each row's covariates, as `transition_matrix` has them.

        The diagonal holds minus the rate of leaving each state, so this is the generator.
        """
        setting = CovariateRows(self.bound, newdata)
        if not setting.is_continuous:
            raise DataError("Only a model with time= has rates. See transition_matrix().")
        table = self._estimated(lambda some: setting.generators(some)[:, :, None], prob, draws)
        return tabulation.by_move(setting, np.ones(()), table, "rate" if prob is None else None)

    def _estimated(
        self, quantity: Callable[[Values], np.ndarray], prob: float | None, draws: int | None
    ) -> dict[str, np.ndarray]:
        """A quantity's estimate, and with ``prob`` any interval that it has."""
        if prob is not None:
            return self._with_interval(quantity, prob, draws or _INTERVAL_DRAWS)
        sample = self._sample(draws)
        count = count_draws(sample)
        chunks = (take_draws(sample, slice(i, i + _CHUNK)) for i in range(0, count, _CHUNK))
        return {"estimate": np.asarray(sum(quantity(chunk).sum(0) for chunk in chunks)) / count}

    def occupancy(
        self, time: Any, newdata: Any = None, *, start: Hashable = None, prob: float = 0.89
    ) -> pd.DataFrame:
        """The probability of being in each state after a ``time``, or after each of a list.

        The chain begins in the state ``start``, or by default as the model's sequences do, and its
        covariates are held at each row of ``newdata``. Without ``time=`` in the model, time counts
        steps. With ``dwell``, the first stay has just begun. For a sequence's own future, see
        `forecast`.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.HMM(["alive", "dead"], {}, known="state", time="years")
        >>> known = model.with_params(initial=[1, 0], rate=[[0, 0.1], [0, 0]])
        >>> known.occupancy([5, 10])["estimate"].round(3).tolist()
        [0.607, 0.393, 0.368, 0.632]
        """
        spans = read_spans(self.bound, time)
        return self._over_time(lambda course: course.matrices, spans, newdata, start, prob)

    def total_time(
        self, time: Any = np.inf, newdata: Any = None, *, start: Hashable = None, prob: float = 0.89
    ) -> pd.DataFrame:
        """The expected time in each state, over all its visits, in the same form as `occupancy`.

        By default that is for ever, so the states of the living add up to the life expectancy.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.HMM(["alive", "dead"], {}, known="state", time="years")
        >>> known = model.with_params(initial=[1, 0], rate=[[0, 0.1], [0, 0]])
        >>> known.total_time(10)["estimate"].round(2).tolist()
        [6.32, 3.68]
        """
        spans = read_spans(self.bound, time, endless=True)
        return self._over_time(lambda course: course.total_times, spans, newdata, start, prob)

    def _over_time(
        self,
        quantity: Callable[[Course], Callable[[Values], np.ndarray]],
        spans: np.ndarray,
        newdata: Any,
        start: Hashable,
        prob: float,
    ) -> pd.DataFrame:
        setting = CovariateRows(self.bound, newdata, with_initial=start is None)
        course = course_of(setting, spans)
        table = self._estimated(
            lambda draws: course.from_start(quantity(course)(draws), draws, start), prob, None
        )
        return tabulation.by_state(setting, spans, table)

    def stationary(self, newdata: Any = None, *, prob: float = 0.89) -> pd.DataFrame:
        """The long-run share of each state, were the covariates held at each row of ``newdata``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.datasets.simulate_casino().truth.stationary()["estimate"].round(3).tolist()
        [0.667, 0.333]
        """
        return self._long_run(CovariateRows.long_run_shares, newdata, prob)

    def dwell_times(self, newdata: Any = None, *, prob: float = 0.89) -> pd.DataFrame:
        """The mean length of a visit to each state, in the same form as `stationary`.

        It is in steps, or in continuous time in the unit of the times: the mean sojourn time.
        """
        return self._long_run(CovariateRows.mean_stays, newdata, prob)

    def _long_run(
        self, quantity: Callable[[CovariateRows, Values], np.ndarray], newdata: Any, prob: float
    ) -> pd.DataFrame:
        setting = CovariateRows(self.bound, newdata)
        table = self._with_interval(partial(quantity, setting), prob, _INTERVAL_DRAWS)
        return tabulation.by_state(setting, np.ones(()), table)
