"""Questions about the hidden states, for one point or averaged over draws."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.arrays import IMPOSSIBLE, random_key
from ppl_models.core.errors import DataError, plain
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import (
    chunks_over_draws,
    count_draws,
    mean_over_draws,
    one_draw,
    over_draws,
    take_draws,
)
from ppl_models.execution.parts import concatenated
from ppl_models.execution.runtime import compiled
from ppl_models.hmm import factors, kernel, simulation
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.data.stretches import Ends, Stretch
from ppl_models.hmm.fitting.em import em_step
from ppl_models.hmm.kernel import ChainFactors, DenseTerm, Grid, states
from ppl_models.hmm.kernel.arithmetic import Logarithmic, MaxSum


def unweighted(values: Values, data: PreparedSequences) -> ChainFactors:
    """Return the factors without weights, which do not affect a sequence's own states."""
    return replace(factors.chain_of(values, data), weights=None)


def by_row(bound: BoundSequences, cells: np.ndarray) -> np.ndarray:
    """``[step, ..., lane]`` results as ``[row, ...]``, in the user's row order."""
    return np.require(bound.sequences.unsort(bound.grid.to_rows(cells)), requirements="W")


def require_possible(bound: BoundSequences, evidence: Float[np.ndarray, "step lane"]) -> None:
    """Refuse data that has probability zero, naming the first row at which it does."""
    if not np.isfinite(evidence.sum()):
        position = int(np.argmin(np.isfinite(bound.grid.to_rows(evidence))))
        sequences = bound.sequences
        raise DataError(
            f"The data is impossible under these parameters from row "
            f"{plain(bound.training_data.index[sequences.rows[position]])!r}, which is step "
            f"{sequences.steps[position]} (from 0) of sequence "
            f"{plain(sequences.ids[sequences.owner[position]])!r}. "
            "Check that row, and the zeros among the probabilities or rates."
        )


def for_each_row(
    bound: BoundSequences, query: Callable[[BoundSequences, int], np.ndarray]
) -> np.ndarray:
    """A result for each of the user's rows, from ``query(part, its number)``."""
    answers = bound.by_part(query)
    return bound.sequences.unsort(np.concatenate(answers)) if bound.is_large else answers[0]


def _own(seeds: np.ndarray, number: int) -> np.ndarray:
    """Return seeds for the part with this ``number``, which no other part has."""
    return seeds + 2**31 * number


def _answer(chain: ChainFactors, question: str) -> states.Beliefs:
    """``question`` is ``"path"``, ``"evidence"``, or a kind of `states.probabilities`."""
    if question == "path":
        return states.best_path(chain)[0]
    if question == "evidence":
        return states.log_likelihoods(chain, by_row=True)
    return states.probabilities(chain, question)


@compiled
def _answer_by_lane(question: str, values: Values, data: PreparedSequences) -> states.Beliefs:
    """`_answer`, with its cells as ``[..., lane, step]`` and its evidence added up."""
    cells, evidence, ends = _answer(unweighted(values, data), question)
    return states.Beliefs(jnp.moveaxis(cells, 0, -1), evidence.sum(), ends)


def _at_one_point(bound: BoundSequences, draws: Values, question: str) -> np.ndarray | None:
    """Return the `_answer` for each of the user's rows under one draw, with little copying.

    Returns None for several draws, for stays and for impossible data, which take the general route.
    """
    if count_draws(draws) > 1 or bound.model.dwell:
        return None
    inner = () if question in ("path", "evidence") else (bound.model.n_states,)
    answers = np.empty((*inner, bound.rows.n_rows), int if question == "path" else float)
    values = take_draws(draws, 0)

    def fill(rows: slice, grid: Grid, lanes: slice, data: PreparedSequences) -> tuple[float, Ends]:
        cells, log_likelihood, ends = _answer_by_lane(question, values, data)
        grid.read_lanes(cells[..., lanes, :], answers[..., rows])
        return log_likelihood, ends

    def of_stretch(stretch: Stretch, data: PreparedSequences) -> tuple[float, Ends]:
        return fill(stretch.own_rows, stretch.grid, stretch.own, data)

    def of_part(part: BoundSequences, number: int) -> float:
        rows = slice(*edges[number : number + 2])
        return fill(rows, part.grid, slice(None), part.prepared_for(draws))[0]

    if in_stretches := bound.stretches_at(draws):
        joins = in_stretches.joins(MaxSum if question == "path" else Logarithmic)
        total = in_stretches.run(of_stretch, joins)
    else:
        total = None
    if total is None:
        edges = np.cumsum([0, *(part.rows.n_rows for part in bound.each_part)])
        total = sum(bound.by_part(of_part))
    return bound.sequences.unsort(answers.T) if np.isfinite(total) else None


def _probabilities(values: Values, kind: str, data: PreparedSequences) -> states.Beliefs:
    return states.probabilities(unweighted(values, data), kind)


def probabilities(
    bound: BoundSequences, draws: Values, kind: str
) -> Float[np.ndarray, "row state"]:
    """Return each row's state probabilities of this ``kind``, averaged over the draws."""

    def of(part: BoundSequences, _: int) -> np.ndarray:
        beliefs = mean_over_draws(_probabilities, draws, part.prepared_for(draws), static=(kind,))
        require_possible(part, beliefs.evidence)
        return by_row(part, beliefs.cells)

    plain = _at_one_point(bound, draws, kind)
    return for_each_row(bound, of) if plain is None else plain


def _evidence(values: Values, data: PreparedSequences) -> Float[Array, "step lane"]:
    return states.evidence(unweighted(values, data))


def row_log_densities(bound: BoundSequences, draws: Values) -> Float[np.ndarray, " row"]:
    """log p(row | earlier rows), with the density averaged over the draws."""

    def of(part: BoundSequences, _: int) -> np.ndarray:
        totals = chunks_over_draws(
            _evidence, draws, part.prepared_for(draws), then=np.logaddexp.reduce
        )
        return by_row(part, functools.reduce(np.logaddexp, totals) - np.log(count_draws(draws)))

    plain = _at_one_point(bound, draws, "evidence")
    return for_each_row(bound, of) if plain is None else plain


def _best_path(
    values: Values, with_trellis: bool, data: PreparedSequences
) -> tuple[states.Beliefs, Array | None]:
    beliefs, trellis = states.best_path(unweighted(values, data))
    return beliefs, trellis if with_trellis else None


def _factors(values: Values, data: PreparedSequences) -> tuple[Array, Array]:
    chain = unweighted(values, data)
    return chain.transition.values, jax.vmap(chain.log_emission)(jnp.arange(len(data.starts)))


def _best_path_for_factors(
    point: tuple[Values, tuple[Array, Array]], data: PreparedSequences
) -> states.Beliefs:
    values, (moves, log_emissions) = point
    chain = unweighted(values, data)
    return states.best_path(
        replace(
            chain,
            transition=replace(chain.transition, values=moves),
            emissions=(DenseTerm(log_emissions),),
        )
    )[0]


def viterbi(bound: BoundSequences, draws: Values) -> Int[np.ndarray, " row"]:
    """The path with the highest log-probability on average over the draws.

    The lengths of any stays are scored at the draws' mean.
    """
    first = take_draws(draws, slice(1))
    for name in dwell.names if (dwell := bound.model.chain.dwell) else ():
        first[name] = draws[name].mean(0, keepdims=True)

    def of(part: BoundSequences, _: int) -> np.ndarray:
        if count_draws(draws) == 1:
            beliefs = over_draws(_best_path, first, part.prepared_for(draws), static=(False,))[0]
        else:
            means = one_draw(mean_over_draws(_factors, draws, part.prepared_for(draws)))
            beliefs = over_draws(_best_path_for_factors, (first, means), part.prepared_for(draws))
        require_possible(part, beliefs.evidence[0])
        return by_row(part, beliefs.cells[0])

    plain = _at_one_point(bound, draws, "path")
    return for_each_row(bound, of) if plain is None else plain


def trellis(
    bound: BoundSequences, values: Values
) -> tuple[Float[np.ndarray, "row state"], Int[np.ndarray, "row state"]]:
    """For one sequence, the best path into each state: its log-probability and its last origin."""
    if bound.model.dwell or bound.model.n_histories > bound.model.n_states:
        raise DataError("With dwell= or ar=, the best path into a state has no one last origin.")
    beliefs, relative = over_draws(_best_path, one_draw(values), bound.prepared, static=(True,))
    require_possible(bound, beliefs.evidence[0])
    scores = (
        bound.grid.to_rows(relative[0])
        + np.cumsum(bound.grid.to_rows(beliefs.evidence[0]))[:, None]
    )
    scores = np.where(scores < IMPOSSIBLE / 2, -np.inf, scores)
    if len(scores) == 1:
        return scores, np.arange(scores.shape[1])[None]
    log_moves = over_draws(factors.log_transition, one_draw(values), bound.prepared)[0]
    log_moves = log_moves[bound.rows.moves.codes] if bound.rows.moves else log_moves
    origins = (scores[:-1, :, None] + log_moves).argmax(1)
    return scores, np.vstack([np.arange(scores.shape[1]), origins])


def _draw_path(draw: tuple[Values, Array], data: PreparedSequences) -> states.Beliefs:
    return states.draw_path(unweighted(draw[0], data), random_key(draw[1]))


def sample_paths(
    bound: BoundSequences, draws: Values, seeds: np.ndarray
) -> Int[np.ndarray, "row draw"]:
    """Draw one path from its posterior under each draw of the parameters."""

    def of(part: BoundSequences, number: int) -> np.ndarray:
        def paths(beliefs: Any) -> np.ndarray:
            require_possible(part, beliefs.evidence[0])
            return beliefs.cells.astype(np.uint8)

        own = draws, _own(seeds, number)
        return by_row(
            part, over_draws(_draw_path, own, part.prepared_for(draws), then=paths).swapaxes(0, 1)
        )

    return for_each_row(bound, of)


def _simulate(draw: tuple[Values, Array], data: PreparedSequences) -> tuple[Array, Array]:
    return simulation.simulate(draw[0], data, random_key(draw[1]))


def simulate(
    bound: BoundSequences, draws: Values, seeds: np.ndarray
) -> tuple[Int[np.ndarray, "row draw"], Float[np.ndarray, "row draw column"]]:
    """Paths and observations, in sorted order."""

    def of(part: BoundSequences, number: int) -> tuple[np.ndarray, np.ndarray]:
        paths, y = over_draws(_simulate, (draws, _own(seeds, number)), part.prepared_for(draws))
        return part.grid.to_rows(paths.swapaxes(0, 1)), part.grid.to_rows(np.moveaxis(y, 2, 0))

    paths, y = concatenated(bound.by_part(of))
    return paths, as_responses(paths, y)


def _along(draw: tuple[Values, Array], path: Array, data: PreparedSequences) -> Array:
    return simulation.along(path, draw[0], data, random_key(draw[1]))


def observations_along(
    bound: BoundSequences, draw: Values, path: Int[np.ndarray, " row"], seeds: np.ndarray
) -> Float[np.ndarray, "row column"]:
    """Observations for a given path under one draw, in sorted order."""
    cells = over_draws(_along, (draw, seeds), bound.grid.to_cells(path, 0), bound.prepared)[0]
    return bound.grid.to_rows(cells.swapaxes(0, 1))


def as_responses(
    paths: Int[np.ndarray, "row draw"], y: Float[np.ndarray, "row draw column"]
) -> Float[np.ndarray, "row draw column"]:
    """Simulated ``response_columns``: the observations or, if there are none, the states."""
    return y if y.shape[-1] else paths[..., None].astype(float)


def overlap(bound: BoundSequences, values: Values) -> Float[np.ndarray, "state state"]:
    """The sums over the observed rows of the products of two states' probabilities."""
    counted = bound.observed * (1 if bound.rows.weights is None else bound.rows.weights)
    smoothed = probabilities(bound, one_draw(values), "smoothed")
    return smoothed.T * bound.sequences.unsort(counted) @ smoothed


def _m_step_checks(values: Values, data: PreparedSequences, newton_steps: Array) -> Array:
    results = em_step.regress(values, em_step.expect(values, data)[1], data, newton_steps)
    n_chain = sum(each.predictor is not None for each in data.transition.estimated)
    return jnp.concatenate([jnp.ones(0, bool), *(reached for _, reached in results[:n_chain])])


def m_step_converges(bound: BoundSequences, values: Values, newton_steps: int) -> np.ndarray:
    """Whether an M-step from ``values`` converges: for the first state, then for each origin."""
    return over_draws(_m_step_checks, one_draw(values), bound.prepared, np.asarray(newton_steps))[0]


def _entropy(values: Values, data: PreparedSequences) -> Array:
    return kernel.entropy(factors.chain_of(values, data))


def entropy(bound: BoundSequences, values: Values) -> float:
    """Return the entropy of the path given the data."""
    draws = one_draw(values)
    return float(over_draws(_entropy, draws, bound.prepared_for(draws))[0])
