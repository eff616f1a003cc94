"""Moves in continuous time: their rates, and the matrix of each span between two rows.

The rate of the move from ``i`` to ``j`` is ``rate[i, j]``, or ``exp(x . rate_coef[i, :, j])`` at
the covariates ``x`` of the row at which the span begins. With ``Q`` the generator of these rates, a
span of length ``t`` has the matrix ``exp(Q t)``.

An entry into an *exact* state is recorded as it happens. So none comes inside a span, and one at
its end has the density ``sum over k of P[i, k] Q[k, j]``, where ``P`` counts only the paths that
enter no exact state, and ``k`` is the unknown state of the instant before.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core import newton
from ppl_models.core.arrays import IMPOSSIBLE, namespace, safe_log
from ppl_models.core.errors import DataError, require_room
from ppl_models.core.parameters import Choices, Elementwise, Parameter, Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.execution import hardware
from ppl_models.hmm.continuous.exponentials import Stacked, log_exponentials
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.regression.formulas import Design
from ppl_models.regression.logit import rows_first
from ppl_models.regression.predictor import DesignRows, Dims, Predictor
from ppl_models.regression.probabilities import Parameters
from ppl_models.regression.slopes import Slopes

MAX_STATES, MAX_COEFFICIENTS = 32, 4096
# Coordinates, and the weak prior of an intercept, are centred on this many moves in a typical gap.
_TYPICAL_MOVES = 0.25
# A rate whose coordinate is beyond _FAR has run off. A further start brings it back to _NEAR.
_FAR, _NEAR = 9.0, 3.0

type Matrices = Float[Array, "span state state"]
type LogRates = Float[Array, "generator move"]


def generator_of(rates: Float[Numbers, "... state state"]) -> Float[Numbers, "... state state"]:
    """``rates`` with the diagonal that makes each row sum to zero."""
    xp, is_diagonal = namespace(rates), np.eye(rates.shape[-1], dtype=bool)
    rates = xp.where(is_diagonal, 0, rates)
    return xp.where(is_diagonal, 0 - rates.sum(-1, keepdims=True), rates)


def closure(moves: Bool[np.ndarray, "state state"]) -> Bool[np.ndarray, "state state"]:
    """Which states can be reached from each by any number of these moves, or by none."""
    reaches = moves | np.eye(len(moves), dtype=bool)
    for _ in range(len(moves).bit_length()):
        reaches = reaches @ reaches
    return reaches


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RateMatrix(Elementwise):
    """A generator. Its diagonal follows from the other entries, and is ignored where given."""

    def from_grid(self, grid: Numbers) -> Numbers:
        return generator_of(super().from_grid(grid))

    def pack(self, value: Numbers) -> Numbers:
        # EM would extrapolate a falling logarithm so far that the rate could never come back.
        xp = namespace(value, self.fixed)
        return xp.sqrt(xp.where(self.varies, (value - self.origin) / self.unit, 0).clip(0))

    def unpack(self, packed: Numbers) -> Numbers:
        return self.from_grid(self.to_grid(self.origin + self.unit * packed**2))

    def sample(self, key: Array) -> Array:
        return generator_of(super().sample(key))

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        return super().same(value, other, tolerance) | np.eye(len(self.fixed), dtype=bool)

    def flaw(self, value: np.ndarray) -> str | None:
        negative = (value < 0) & ~np.eye(len(value), dtype=bool)
        return f"has the negative rate {value[negative][0]:g}" if negative.any() else None


@dataclass(frozen=True)
class Rates:
    """The rates of the allowed ``moves``: constant, or log-linear if there is a ``predictor``.

    It has the methods of `LabelProbabilities`, whose rows are here `Spans`. Only weak priors and
    starts read ``typical_gap``.
    """

    name: str
    dims: tuple[str, ...]
    n_states: int
    moves: tuple[tuple[int, int], ...]
    exact: tuple[int, ...] = ()
    predictor: Predictor | None = None
    typical_gap: float = 1.0

    @property
    def estimated(self) -> str:
        """The parameter that the M-step moves."""
        return self.predictor.coef if self.predictor else self.name

    @property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The state that each move leaves, and the one that it enters."""
        origins, targets = np.array(self.moves, int).reshape(-1, 2).T
        return origins, targets

    @property
    def allowed(self) -> Bool[np.ndarray, "state state"]:
        allowed = np.zeros((self.n_states, self.n_states), bool)
        allowed[self._ends] = True
        return allowed

    @property
    def is_exact(self) -> Bool[np.ndarray, " state"]:
        return np.isin(np.arange(self.n_states), self.exact)

    @property
    def is_final(self) -> Bool[np.ndarray, " state"]:
        """The exact states that are never left, such as death."""
        return self.is_exact & ~self.allowed.any(1)

    @property
    def leaves_exact(self) -> bool:
        """Whether some exact state can be left, so that a path could pass through it unseen."""
        return bool((self.is_exact & ~self.is_final).any())

    def parameter_dims(self) -> Dims:
        return self.predictor.parameter_dims() if self.predictor else {self.name: self.dims}

    def weak_priors(self) -> dict[str, str]:
        if self.predictor:
            return self.predictor.weak_priors()
        return {self.name: "Gamma, worth one move out of each state after one typical gap"}

    def parameters(self, choices: Choices, designs: Mapping[str, Design]) -> dict[str, Parameter]:
        allowed, typical = self.allowed, _TYPICAL_MOVES / self.typical_gap
        if self.predictor is None:
            name, fixed = self.name, np.where(allowed, choices.fixed_entries(self.name), 0)
            fixed = np.where(np.isnan(fixed).any(1, keepdims=True), fixed, generator_of(fixed))
            shape = 1 + 1 / allowed.sum(1, keepdims=True).clip(1)
            weak = dist.Gamma(shape, np.full(shape.shape, self.typical_gap), validate_args=False)
            matrix = RateMatrix.build(
                name, choices.prior(name), fixed, weak, spread=typical, domain=(0, np.inf)
            )
            return {name: _in_one_block(matrix)}
        name, design = self.predictor.coef, designs[self.name]
        size = allowed.size * len(design.terms)
        require_room("States^2 x terms", size, MAX_COEFFICIENTS, "Use fewer of either.")
        fixed = np.where(allowed[:, None], choices.fixed_entries(name), 0)
        center, unit = np.full(self.n_states, np.log(typical)), np.ones(self.n_states)
        slopes = Slopes.build(name, choices.prior(name), fixed, design, center, unit)
        smooths = self.predictor.smooth_parameters(choices, design, slopes, 1.0)
        effects = self.predictor.effect_parameters(choices, design, 1.0, allowed)
        return {name: _in_one_block(slopes)} | smooths | effects

    def possible(self, parameters: Parameters) -> Bool[np.ndarray, "state state"]:
        """Which states can follow each at the next row, by any number of moves."""
        return closure(self.allowed)

    def start(self, probabilities: np.ndarray, designs: Mapping[str, Design]) -> Values:
        """Values that give roughly these probabilities over a typical gap."""
        rates = probabilities / self.typical_gap
        if self.predictor is None:
            return {self.name: generator_of(rates)}
        return {self.predictor.coef: self.predictor.constant(designs[self.name], np.log(rates))}

    def revived(self, values: Values, parameters: Parameters) -> list[Values]:
        """A start whose rates are away from zero and infinity, if some of ``values`` are not.

        The objective is flat there, so a climb stays even if the data would now have it leave.
        """
        name = self.estimated
        position = parameters[name].unconstrain(values[name])
        if (np.abs(position) < _FAR).all():
            return []
        return [values | {name: parameters[name].constrain(position.clip(-_NEAR, _NEAR))}]

    def log_rates(
        self, values: Values, parameters: Parameters, rows: DesignRows | None
    ) -> LogRates:
        """Return each move's log rate at each of the ``rows``, or once without covariates."""
        if self.predictor is None:
            return safe_log(jnp.asarray(values[self.name])[self._ends])[None]
        assert rows is not None
        return self.predictor.predict(values, parameters, rows)[:, *self._ends]

    def _as_matrices(self, by_move: Float[Array, "row move"], fill: float) -> Matrices:
        blank = jnp.full((len(by_move), self.n_states, self.n_states), fill, by_move.dtype)
        return blank.at[:, *self._ends].set(by_move, unique_indices=True)

    def generators(
        self, values: Values, parameters: Parameters, rows: DesignRows | None
    ) -> Matrices:
        """``Q`` at each of the ``rows``, or once for all if there are no covariates."""
        return generator_of(self._as_matrices(jnp.exp(self.log_rates(values, parameters, rows)), 0))

    def _log_rates_of(self, values: Values, parameters: Parameters, spans: Spans) -> LogRates:
        examples = jax.tree.map(jnp.asarray, spans).examples
        log_rates = self.log_rates(values, parameters, examples.covariates)
        return jnp.broadcast_to(log_rates, (len(examples.length), len(self.moves)))

    def log_probabilities(self, values: Values, parameters: Parameters, spans: Spans) -> Matrices:
        """The matrix of each span. Where it ends in an entry into an exact state, a density."""
        return rows_first(self._log_matrices(self._log_rates_of(values, parameters, spans), spans))

    def _log_matrices(self, log_rates: LogRates, spans: Spans) -> Stacked:
        spans, size = jax.tree.map(jnp.asarray, spans), self.n_states
        which = None if spans.generator is None else spans.generator.argmax(1)
        rates = self._as_matrices(jnp.exp(log_rates), 0)
        if self.leaves_exact:
            # While a span is watched, entries lead to one further state, which is then dropped.
            unseen = rates * (spans.examples.is_watched[:, None, None] & self.is_exact)
            rates = jnp.concatenate([rates - unseen, unseen.sum(-1, keepdims=True)], -1)
            rates = jnp.pad(rates, ((0, 0), (0, 1), (0, 0)))
        logs = log_exponentials(generator_of(rates), spans.length, which)[:size, :size]
        return self._with_exact(logs, log_rates, spans, which) if self.exact else logs

    def _with_exact(
        self, logs: Stacked, log_rates: LogRates, spans: Spans, which: Array | None
    ) -> Stacked:
        """The matrices, with a density for each entry that is seen, and no entry that is not."""
        by_span = log_rates.T if which is None or len(log_rates) == 1 else log_rates.T[:, which]
        states, columns = np.arange(self.n_states)[:, None], []
        for state, column in enumerate(jnp.unstack(logs, axis=1)):
            if state not in self.exact:
                columns.append(jnp.where(spans.ends_in_exact, IMPOSSIBLE, column))
                continue
            ways = [logs[:, i] + by_span[m] for m, (i, j) in enumerate(self.moves) if j == state]
            entry = _log_sum(ways) if ways else IMPOSSIBLE
            is_stay = (states == state) & ~self.is_final[state]
            unseen = jnp.where(is_stay | ~spans.is_watched, column, IMPOSSIBLE)
            columns.append(jnp.where(spans.ends_in_exact & (states != state), entry, unseen))
        return jnp.maximum(jnp.stack(columns, 1), IMPOSSIBLE)

    def expected_log_likelihood(
        self, values: Values, parameters: Parameters, spans: Spans, counts: Stacked
    ) -> Array:
        """The M-step's objective, given how often each span is expected to join two states.

        The moves inside the spans are summed out, and not filled in as the textbook's EM does,
        which crawls when the spans are long.
        """
        log_rates = self._log_rates_of(values, parameters, spans)
        return _expected_log_likelihood(self, log_rates, spans, counts)


def _log_sum(logs: list[Array]) -> Array:
    """Log-sum-exp, written out so that it and its derivatives fuse with their inputs."""
    top = lax.stop_gradient(functools.reduce(jnp.maximum, logs))
    return top + jnp.log(sum(jnp.exp(each - top) for each in logs))


def allowed_moves(
    name: str, fixed: np.ndarray, *, has_formula: bool
) -> tuple[tuple[int, int], ...]:
    """The moves that no zero among these ``fixed`` rates rules out."""
    allowed = (fixed != 0) & ~np.eye(len(fixed), dtype=bool)
    if has_formula and not np.isnan(fixed[allowed]).all():
        raise DataError(
            f"With a formula, fixed[{name!r}] can only rule moves out: use zeros, and NaN for the "
            f"rest. To fix effects, use '{name}_coef'."
        )
    return tuple((i, j) for i, j in np.argwhere(allowed).tolist())


def _in_one_block[Kind: Parameter](parameter: Kind) -> Kind:
    """A span's matrix depends on the rates out of every state, so Newton steps take all at once."""
    return replace(parameter, movable=parameter.movable.reshape(1, -1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _expected_log_likelihood(
    rates: Rates, log_rates: LogRates, spans: Spans, counts: Stacked
) -> Array:
    """Its first two derivatives cost a pass for each move, however many terms the formula has."""
    return _total(rates, log_rates, spans, counts)


def _total(rates: Rates, log_rates: LogRates, spans: Spans, counts: Stacked) -> Array:
    return jnp.where(counts == 0, 0, counts * rates._log_matrices(log_rates, spans)).sum()


@_expected_log_likelihood.defjvp
def _through_its_quadratic(
    rates: Rates, primals: tuple[LogRates, Spans, Stacked], tangents: Any
) -> Any:
    anchor, spans, counts = lax.stop_gradient(primals)
    total = functools.partial(_total, rates, spans=spans, counts=counts)
    is_small = counts.size * len(rates.moves) <= hardware.sizes().part_entries
    # With shared generators, each move's thin matrix products then join into wide ones.
    at_once, free = is_small and spans.generator is not None, np.ones(anchor.shape, bool)
    value, gradient, hessian = newton.derivatives(total, free, anchor, at_once=at_once)

    def quadratic(log_rates: LogRates) -> Array:
        move = log_rates - anchor
        return value + (move * (gradient + (hessian * move[:, None]).sum(-1) / 2)).sum()

    return jax.jvp(quadratic, primals[:1], tangents[:1])
