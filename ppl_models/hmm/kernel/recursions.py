"""The forward and backward recursions of a hidden Markov chain."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import static
from ppl_models.core.layouts import fold
from ppl_models.hmm.kernel import arithmetic as ar
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, Matrix, Scaled, Vector, once
from ppl_models.hmm.kernel.joins import Joins, LaneMatrices, LogArithmetic, join, lane_matrices
from ppl_models.hmm.kernel.lanes import CONTINUES, PADDING, STARTS, Lanes, Places, settle
from ppl_models.hmm.kernel.memory import Arrivals, Memory
from ppl_models.hmm.kernel.pattern import MovePattern
from ppl_models.hmm.kernel.stay_lengths import StayLengths
from ppl_models.hmm.kernel.terms import DenseTerm, LookupTerm, SharedTerm, Term, put_row, row

type LaneEnds = Float[Array, "value lane"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainFactors:
    """Log-factors of hidden Markov chains laid out in lanes.

    ``transition.at(t)[i, j]`` is the log-probability of moving from state ``i`` at step ``t - 1``
    to ``j`` at step ``t``; it is not used where a sequence starts. ``emissions`` are added up, and
    one of them holds the initial log-probabilities at each start. ``scalable`` says whether all
    transitions exceed `smallest_scalable`; with None both arithmetics are compiled and the values
    decide. ``weights``, equal within a sequence, say how many times each one counts.

    With an ``order``, emissions may be given for each history of so many earlier states. With
    ``stays`` the chain is semi-Markov, and ``transition`` says where it goes when a stay ends. A
    chain with neither may have the ``pattern`` of its transitions' zeros. A stretch of a longer
    chain that `is_joined` is given its ``known_joins``.
    """

    transition: SharedTerm | DenseTerm | LookupTerm
    emissions: tuple[Term, ...]
    lanes: Lanes
    scalable: bool | None = static(default=None)
    weights: Float[Any, "step lane"] | None = None
    order: int = static(default=0)
    stays: StayLengths | None = None
    pattern: MovePattern | None = static(default=None)
    known_joins: Joins | None = None

    @property
    def memory(self) -> Memory:
        return Memory(self.transition.values.shape[-2], self.order)

    @property
    def links(self) -> Memory | MovePattern:
        """The object that lists each history's possible origins, and sums over them."""
        return self.pattern if self.pattern and self.pattern.is_sparse else self.memory

    @property
    def is_joined(self) -> bool:
        return bool(self.pattern and self.pattern.is_joined)

    def lane_matrices(self, arithmetic: LogArithmetic) -> LaneMatrices:
        assert self.pattern is not None
        routes, moves = self.pattern.routes, self.moves(Logarithmic)
        return lane_matrices(arithmetic, routes, self.lanes, moves.at, self.log_emission)

    def joins(self, arithmetic: Arithmetic) -> Joins | None:
        """The messages at the cuts, if the chain `is_joined`."""
        if self.known_joins or not self.is_joined:
            return self.known_joins
        in_logs = arithmetic if issubclass(arithmetic, Logarithmic) else Logarithmic
        return join(in_logs, self.lane_matrices(in_logs), at_once=bool(self.lanes.unrolled))

    @property
    def tolerance(self) -> float:
        """How closely the messages on the two sides of a cut must agree."""
        return ar.tolerance(self.transition.values.dtype, is_joined=self.is_joined)

    def settle[Out](
        self,
        step: Callable[[Array, Array, Out], tuple[Array, Out]],
        guess: Array,
        out: Out,
        agree: Callable[[Array, Array, float], Array],
        **options: Any,
    ) -> tuple[Array, Out]:
        """`lanes.settle`. If the chain `is_joined`, the ``guess`` must come from its `joins`."""
        lanes = self.lanes.without_run_up() if self.is_joined else self.lanes
        # A lane's matrix loses digits only to a far outlier that no state within reach explains.
        is_sure = self.is_joined and self.scalable
        check = None if is_sure else lambda a, b: agree(a, b, self.tolerance)
        return settle(step, lanes, guess, out, check, **options)

    @property
    def values(self) -> tuple[Any, ...]:
        """All that can be differentiated: the transition's values, each emission's, any stays'."""
        of_terms = (self.transition.values, *(term.values for term in self.emissions))
        return of_terms if self.stays is None else (*of_terms, self.stays)

    def with_values(self, values: tuple[Any, ...]) -> "ChainFactors":
        terms = zip((self.transition, *self.emissions), values, strict=False)
        transition, *emissions = (replace(term, values=value) for term, value in terms)
        stays = self.stays and values[-1]
        return replace(self, transition=transition, emissions=tuple(emissions), stays=stays)  # type: ignore[arg-type]

    def log_emission(self, t: Array) -> Vector:
        first, *others = (self.memory.repeated(term.at(t)) for term in self.emissions)
        return once(jnp.maximum(sum(others, first), ar.IMPOSSIBLE))

    def predict(self, arithmetic: Arithmetic, message: Vector, matrix: Matrix) -> Vector:
        """The next row's message, before its emission."""
        if arithmetic is Scaled:
            return Scaled.predict(message, matrix)
        return arithmetic.total(self.links.arrivals(message, matrix))  # type: ignore[union-attr]

    def role(self, t: Array) -> Array:
        return row(jnp.asarray(self.lanes.role), t)

    def counted(self, t: Array, value: Array) -> Array:
        """``value`` as it counts towards a total: weighted, and not at all in the padding."""
        counts = self.role(t) != PADDING
        value = jnp.where(counts if self.lanes.own is None else counts & self.lanes.own, value, 0)
        return value if self.weights is None else value * row(self.weights, t)

    def counted_cells(self, cells: Float[Array, "step ... lane"]) -> Float[Array, "step ... lane"]:
        """`counted`, for every step."""
        return jax.vmap(self.counted)(jnp.arange(len(cells)), cells)

    def moves(self, arithmetic: Arithmetic) -> SharedTerm | DenseTerm | LookupTerm:
        return replace(self.transition, values=arithmetic.from_log(self.transition.values))

    def log_moves_into(self, cells: Places) -> Float[Array, "row state state #sequence"]:
        if isinstance(self.transition, SharedTerm):
            return jax.vmap(self.transition.at)(cells[0][:, 0])
        assert isinstance(self.transition, LookupTerm)
        return jnp.moveaxis(
            self.transition.values[jnp.asarray(self.transition.codes)[cells]], 1, -1
        )

    def zeros(self) -> Float[Array, "step state lane"]:
        n_steps, n_lanes = self.lanes.role.shape
        return jnp.zeros((n_steps, self.memory.size, n_lanes), self.transition.values.dtype)

    def exactly[Out](self, run: Callable[[Arithmetic], Out]) -> Out:
        """Call ``run`` with the fastest arithmetic that is exact for this chain."""
        if self.order:
            # A history that underflows may yet be the one that later emissions ask for.
            return run(Logarithmic)
        if self.scalable is not None:
            return run(Scaled if self.scalable else Logarithmic)
        values = self.transition.values
        scalable = jnp.min(values) > ar.smallest_scalable(values.dtype)
        return lax.cond(scalable, lambda: run(Scaled), lambda: run(Logarithmic))


class Filtered(NamedTuple):
    """The forward pass: ``messages[t]`` is proportional to p(state | rows up to t).

    A chain that `is_joined` also has the ``future`` of its `Joins`.
    """

    messages: Float[Array, "step state lane"]
    entering: Float[Array, "state lane"]
    log_likelihood: Float[Array, "#step lane"]
    future: Float[Array, "state lane"] | None = None

    def before(self, t: Array) -> Vector:
        return jnp.where(t == 0, self.entering, row(self.messages, jnp.maximum(t - 1, 0)))

    def last(self, lanes: Lanes) -> Vector:
        return row(self.messages, jnp.asarray(lanes.n_steps) - 1)


def _or_impossible(log_likelihood: Array) -> Array:
    return jnp.where(log_likelihood < ar.IMPOSSIBLE * 1e-10, -jnp.inf, log_likelihood)


def lane_log_likelihoods(chain: ChainFactors) -> Float[Array, " lane"]:
    """Return each lane's log-likelihood, for a chain without stays."""

    joins = chain.joins(Logarithmic)
    known = replace(chain, known_joins=joins)

    def filtered() -> Array:
        return known.exactly(lambda arithmetic: forward(known, arithmetic).log_likelihood[0])

    if joins is None:
        return filtered()
    # The joins hold the answer already, unless a sequence starts within a lane.
    return lax.cond(
        (jnp.asarray(chain.lanes.role)[1:] == STARTS).any(),
        filtered,
        lambda: _or_impossible(chain.counted(jnp.asarray(0), joins.evidence)),
    )


def forward(chain: ChainFactors, arithmetic: Arithmetic, *, by_row: bool = False) -> Filtered:
    """Filter every lane. The log-likelihood is per lane, or per cell with ``by_row``."""
    moves, messages = chain.moves(arithmetic), chain.zeros()
    type Out = tuple[Array, Array]

    def step(t: Array, message: Vector, out: Out) -> tuple[Vector, Out]:
        messages, total = out
        role = chain.role(t)
        predicted = chain.predict(arithmetic, message, moves.at(t))
        predicted = jnp.where(role == CONTINUES, predicted, arithmetic.one + chain.memory.log_start)
        message, evidence = arithmetic.condition(predicted, chain.log_emission(t))
        evidence = chain.counted(t, evidence)
        total = put_row(total, t, evidence) if by_row else total + evidence
        return message, (put_row(messages, t, message), total)

    joins = chain.joins(arithmetic)
    entering, (messages, total) = chain.settle(
        step,
        arithmetic.from_log(joins.entering if joins else jnp.zeros_like(messages[0])),
        (messages, messages[: None if by_row else 1, 0]),
        arithmetic.agree,
        restart=lambda out: out if by_row else (out[0], jnp.zeros_like(out[1])),
    )
    return Filtered(messages, entering, _or_impossible(total), joins and joins.future)


def backward(
    chain: ChainFactors, arithmetic: Arithmetic, filtered: Filtered
) -> tuple[Float[Array, "step state lane"], Array]:
    """The smoothed state probabilities, and the expected counts of ``chain.transition``'s moves.

    With filtered ``a`` at the step before, transition ``A`` and smoothed ``g``, the chance of the
    move ``i -> j`` is ``a[i] A[i, j] g[j] / (a A)[j]``, and its sum over ``j`` is the previous
    ``g``. No emission is needed again, and the scale of ``a`` cancels.
    """
    moves, n_lanes = chain.moves(arithmetic), chain.lanes.role.shape[1]
    by_product = arithmetic is Scaled and isinstance(moves, SharedTerm) and ar.is_large(moves.at(0))
    type Out = tuple[Array, Array]

    def back(t: Array, smoothed: Vector) -> tuple[Vector, Matrix]:
        """The row before's probabilities, and what each move adds to its count."""
        role, before, matrix = chain.role(t), once(filtered.before(t)), moves.at(t)
        arriving = jnp.where(role == CONTINUES, smoothed, 0)
        if arithmetic is Scaled:
            ratio = once(arriving / ar.vector_times(before, matrix))
            previous = before * ar.vector_times(ratio, matrix.swapaxes(0, 1))
            is_plain = chain.weights is None and chain.lanes.own is None
            ratio = ratio if is_plain else chain.counted(t, ratio)
            pairs = (
                ar.product(before, ratio.T)[..., None] if by_product else before[:, None] * ratio
            )
        else:
            pairs = once(origins(chain.links.arrivals(before, matrix)) * arriving)
            previous = chain.links.by_origin(pairs)
            pairs = chain.counted(t, chain.links.by_move(pairs))
        return jnp.where(role == CONTINUES, previous, arithmetic.to_probability(before)), pairs

    def step(t: Array, smoothed: Vector, out: Out) -> tuple[Vector, Out]:
        (cells, counts), (previous, pairs) = out, back(t, smoothed)
        counts = counts if chain.lanes.unrolled else moves.tally(counts, t, pairs)
        return previous, (put_row(cells, t, smoothed), counts)

    last = filtered.last(chain.lanes)
    if filtered.future is not None:
        last = arithmetic.from_log(
            Logarithmic.condition(arithmetic.to_log(last), filtered.future)[0]
        )
    _, (smoothed, counts) = chain.settle(
        step,
        arithmetic.to_probability(last),
        (chain.zeros(), moves.empty(1 if by_product else n_lanes)),
        lambda a, b, within: ~(jnp.abs(a - b) > within),
        restart=lambda out: (out[0], jnp.zeros_like(out[1])),
        reverse=True,
    )
    if chain.lanes.unrolled:
        counts = moves.total(jax.vmap(back)(jnp.arange(len(smoothed)), smoothed)[1])
    else:
        counts = moves.finish(counts)
    return smoothed, counts * (moves.values if arithmetic is Scaled else 1)


def lane_ends(
    chain: ChainFactors, arithmetic: Arithmetic, filtered: Filtered, smoothed: Array | None = None
) -> LaneEnds | None:
    """For a stretch: both passes' results at each lane's last row, to compare with a neighbour's.

    ``smoothed`` has probabilities or a path. A difference between two of these numbers is
    absolute where they are small, and relative where they are large.
    """
    if chain.lanes.own is None:
        return None
    last = filtered.last(chain.lanes)
    if arithmetic is Scaled:
        last = jnp.log(Scaled.to_probability(last) + Scaled.negligible(last.dtype))
    ends = [jnp.sign(last) * jnp.log1p(jnp.abs(jnp.maximum(last, ar.IMPOSSIBLE / 2)))]
    if smoothed is not None:
        ends.append(row(smoothed, jnp.asarray(chain.lanes.n_steps) - 1))
    return jnp.vstack(ends)


def origins(joint: Arrivals) -> Arrivals:
    """p(origin | next state, rows so far), from the logarithms of their joint probabilities."""
    weight = once(jnp.exp(joint - once(fold(jnp.maximum, joint))))
    return weight * once(1 / fold(jnp.add, weight))
