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
from ppl_models.inference.climb import Climb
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
    while going := [climb for climb in climbs if climb.plain_passes(n_iter)][:width]:
        spare = width - len(going)
        counts = np.array([climb.plain_passes(n_iter) for climb in going] + [0] * spare)
        each = [climb.state for climb in going] + [going[0].state] * spare
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *each)

        def chunk(n: int) -> tuple[np.ndarray, em.State, np.ndarray]:
            return _iterate(first.em_step, stacked, first.data, first.controls, counts.clip(max=n))

        _, (done, states, scores) = pacer.run(chunk, int(counts.max()))
        for i, climb in enumerate(going):
            climb.record(take_draws(states, i), scores[i, : done[i]])
        bar.update(int(done.sum()))
