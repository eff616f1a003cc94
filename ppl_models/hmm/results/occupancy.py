"""Where a chain is, and how long it has spent in each state, after any span of time."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.linalg import expm

from ppl_models.core.errors import DataError, require_known, require_room
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, each_draw
from ppl_models.hmm.continuous.rates import closure
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results.dynamics import CovariateRows, Matrices

MAX_ENTRIES = 100_000_000
# The Fourier transform's points for each term of the power series, and the error from aliasing.
_POINTS_PER_TERM, _ALIASING = 4, 1e-13

type OverTime = Float[np.ndarray, "draw row time state state"]


def require_markov(bound: BoundSequences) -> None:
    """Refuse a transition matrix over several steps where the state alone does not determine it."""
    if bound.model.dwell:
        raise DataError(
            "With dwell=, where the chain will be depends on how long its stay has lasted. Use "
            "occupancy(time, start=) for a stay that has just begun, or forecast()."
        )


def read_spans(
    bound: BoundSequences, time: Any, *, endless: bool = False
) -> Float[np.ndarray, "*time"]:
    """A user's span or spans: of continuous time, or whole numbers of steps."""
    timescale, given = bound.encoding.timescale, np.asarray(time)
    if timescale is None and (given.dtype.kind not in "iuf" or (given != np.floor(given)).any()):
        raise DataError(
            f"Without time= in the model, time counts whole steps, and cannot be {time!r}."
        )
    spans = timescale.as_numbers(time) if timescale else given
    if (
        spans.ndim > 1
        or not spans.size
        or not ((spans >= 0) & (endless | np.isfinite(spans))).all()
    ):
        kind = "zero or more" if endless else "finite, and zero or more"
        raise DataError(f"time must be one span or a list of them, each {kind}, but is {time!r}.")
    return spans


class Course:
    """The course of the chain over some ``spans``, with its covariates held at each row."""

    def __init__(self, setting: CovariateRows, spans: Float[np.ndarray, "*time"]) -> None:
        self._setting, self._spans = setting, np.atleast_1d(spans)

    def _change(self, draws: Values) -> Matrices:
        """The generator ``Q``, or in discrete time ``A - I``, which plays the same part."""
        setting = self._setting
        size = count_draws(draws) * len(setting.covariates) * len(self._spans) * setting.n_states**2
        require_room("Draws x rows x times x states^2", size, MAX_ENTRIES, "Ask for fewer at once.")
        if setting.is_continuous:
            return setting.generators(draws)
        return setting.matrices(draws) - np.eye(setting.n_states)

    def _after(self, change: np.ndarray, span: float) -> np.ndarray:
        if self._setting.is_continuous:
            return expm(change * span).clip(0)
        return np.linalg.matrix_power(np.eye(change.shape[-1]) + change, int(span))

    def matrices(self, draws: Values) -> OverTime:
        """The probability of each state after each span, given the state before it."""
        change = self._change(draws)
        matrices = np.stack([self._after(change, span) for span in self._spans], 2)
        return matrices / matrices.sum(-1, keepdims=True)

    def total_times(self, draws: Values) -> OverTime:
        """The expected time in each state during each span, given the state at its start.

        It is a corner of the matrix of a larger system, whose further entries add the time up.
        """
        change, size = self._change(draws), self._setting.n_states
        counting = np.zeros((*change.shape[:2], 2 * size, 2 * size))
        counting[..., :size, :size], counting[..., :size, size:] = change, np.eye(size)
        totals = (
            _in_all(change) if np.isinf(span) else self._after(counting, span)[..., :size, size:]
            for span in self._spans
        )
        return np.stack(list(totals), 2)

    def from_start(
        self, quantity: OverTime, draws: Values, start: Hashable
    ) -> Float[np.ndarray, "draw row time state"]:
        """A ``quantity`` given the state ``start``, or averaged over the model's first states."""
        labels = self._setting.bound.model.state_labels
        if start is not None:
            require_known("state to start from:", start, labels)
            return quantity[..., labels.index(start), :]
        chances = self._setting.initial(draws)[:, :, None, :, None]
        return (chances * np.where(chances > 0, quantity, 0)).sum(-2)


class SemiMarkovCourse(Course):
    """The course of a chain whose stays have their own lengths, from the first row of a stay.

    With ``F(z)`` the diagonal matrix of the lengths' generating functions and ``A`` the moves, the
    probabilities after ``t`` steps are the coefficients of ``z^t`` in the renewal series
    ``(I - F(z) A)^-1 (I - F(z)) / (1 - z)``. A Fourier transform reads them off to about 1e-10.
    """

    def _each_step(self, draws: Values) -> Iterator[Float[np.ndarray, "row step state state"]]:
        """For each draw, the `matrices` after every number of steps up to the longest span."""
        setting, dwell = self._setting, self._setting.bound.model.chain.dwell
        assert dwell is not None
        n_terms = int(self._spans[np.isfinite(self._spans)].max(initial=0)) + 1
        n_points, identity = _POINTS_PER_TERM * n_terms, np.eye(setting.n_states)
        size = count_draws(draws) * len(setting.covariates) * n_terms * identity.size
        remedy = "Ask for a shorter time, or for the long run with stationary()."
        require_room("Draws x rows x steps x states^2", size, MAX_ENTRIES, remedy)
        radius = _ALIASING ** (1 / n_points)
        z = radius * np.exp(-2j * np.pi * np.fft.rfftfreq(n_points))
        for values, moves in zip(each_draw(draws), setting.matrices(draws), strict=True):
            ending = dwell.generating_function(values, z)
            beginnings = np.linalg.inv(identity - ending[:, :, None] * moves[:, None])
            series = beginnings * ((1 - ending) / (1 - z[:, None]))[:, None]
            terms = np.fft.irfft(series, n_points, axis=1)[:, :n_terms]
            yield (terms / radius ** np.arange(n_terms)[:, None, None]).clip(0, 1)

    def matrices(self, draws: Values) -> OverTime:
        return np.array([steps[:, self._spans.astype(int)] for steps in self._each_step(draws)])

    def total_times(self, draws: Values) -> OverTime:
        is_endless = np.isinf(self._spans)
        spans = np.where(is_endless, 0, self._spans).astype(int)
        totals = np.array([(each.cumsum(1) - each)[:, spans] for each in self._each_step(draws)])
        if is_endless.any():
            # In all, only the stays' means matter, so a Markov chain with the same ones will do.
            change = self._change(draws) / self._setting.mean_stays(draws)[..., None]
            totals[:, :, is_endless] = _in_all(change)[:, :, None]
        return totals


def course_of(setting: CovariateRows, spans: Float[np.ndarray, "*time"]) -> Course:
    """The course of the model's own kind of chain."""
    return (SemiMarkovCourse if setting.bound.model.dwell else Course)(setting, spans)


def _in_all(change: Matrices) -> Matrices:
    """The expected time ever spent in each state, infinite if the chain keeps returning."""
    reaches = closure(change.max((0, 1)) > 0)
    passing = np.flatnonzero((reaches & ~reaches.T).any(1))
    totals = np.broadcast_to(np.where(reaches, np.inf, 0), change.shape).copy()
    among = ..., passing[:, None], passing
    totals[among] = np.linalg.inv(-change[among]) * reaches[among]
    return totals
