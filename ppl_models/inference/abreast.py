"""One problem's climbs on a batch axis, for an accelerator.

There a pass costs about as much for several starts as for one, since most of its time goes in
launching small kernels. On a CPU the climbs take a thread each instead.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from ppl_models.core.arrays import ProgramData
from ppl_models.execution import hardware
from ppl_models.execution.mapping import take_draws
from ppl_models.execution.progress import Bar
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import Pacer
from ppl_models.inference import em
from ppl_models.inference.climb import Climb, Passes, advance_together
from ppl_models.inference.em.step import Divided, EMStep

_MOST_ABREAST = 8


@compiled
def _iterate(
    step: EMStep, states: em.State, data: ProgramData, controls: em.Controls, counts: Array
) -> tuple[Array, em.State, Array]:
    return jax.vmap(lambda state, n: em.iterate(step, state, data, controls, n))(states, counts)


def _width(climbs: Sequence[Climb]) -> int:
    """Return how many climbs to run at once: a power of two, so that few widths compile."""
    first = climbs[0]
    if isinstance(first.data, Divided) or any(climb.data is not first.data for climb in climbs):
        return 1
    # A pass stores a few numbers for each number of the data and each label.
    n_labels = max(max(np.shape(value), default=1) for value in first.state.best.values())
    stored = n_labels * sum(np.size(leaf) for leaf in jax.tree.leaves(first.data))
    room = hardware.sizes().part_entries / stored
    return hardware.power_below(min(room, 2 * len(climbs) - 1, _MOST_ABREAST))


def advance(climbs: Sequence[Climb], n_iter: int, bar: Bar) -> None:
    """Make as many of the passes towards ``n_iter`` updates as need no decision by the host."""
    if not climbs or (width := _width(climbs)) == 1:
        return
    first, pacer = climbs[0], Pacer(em.CHUNK)
    for climb in climbs:
        climb.aim_at(n_iter)

    def make_passes(chosen: list[int], states: em.State, counts: np.ndarray) -> Passes:
        # Spare places repeat the last climb, and make no passes.
        places = np.arange(width)
        filled = places.clip(max=len(chosen) - 1)
        states, counts = take_draws(states, filled), counts[filled] * (places == filled)

        def chunk(n: int) -> Passes:
            return _iterate(first.em_step, states, first.data, first.controls, counts.clip(max=n))

        return take_draws(pacer.run(chunk, int(counts.max()))[1], slice(len(chosen)))

    advance_together(climbs, [n_iter] * len(climbs), make_passes, width, bar)
