"""A small problem's rows in a single lane, so that many such problems can run side by side."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Int

from ppl_models.core.parameters import Parameter
from ppl_models.hmm.data.prepared import PreparedSequences, lay_out
from ppl_models.hmm.data.rows import SortedRows
from ppl_models.hmm.kernel.lanes import CONTINUES, PADDING, STARTS, Grid, Lanes
from ppl_models.hmm.specification import MarkovSpecification

# The lengths of a lane are few, so that few compile. A problem with more rows or states than these
# vectorises well enough by itself.
_CAPACITIES, _MOST_HISTORIES = (256, 1024), 8


def capacities(
    model: MarkovSpecification, n_rows: Int[np.ndarray, " problem"]
) -> Int[np.ndarray, " problem"]:
    """Return the length of each problem's lane, or 0 for one that is better run by itself."""
    is_suited = model.n_histories <= _MOST_HISTORIES and not (model.dwell or model.chain.rates)
    return np.array([*_CAPACITIES, 0])[np.searchsorted(_CAPACITIES, n_rows)] * is_suited


def _roles(
    rows: SortedRows, firsts: np.ndarray, n_rows: np.ndarray, capacity: int
) -> tuple[Int[np.ndarray, "problem step"], Int[np.ndarray, "problem step"]]:
    """The row that each cell reads, and the cell's role, for runs of whole sequences."""
    steps, role = np.arange(capacity), np.full(rows.n_rows + 1, CONTINUES, np.int32)
    role[rows.firsts], role[-1] = STARTS, PADDING
    cells = np.where(steps < n_rows[:, None], firsts[:, None] + steps, rows.n_rows)
    return cells, role[cells]


def laid_out(
    model: MarkovSpecification, parameters: dict[str, Parameter], rows: SortedRows
) -> PreparedSequences | None:
    """Lay one problem's rows out in one lane. Returns None if it is better run by itself."""
    n_rows = np.array([rows.n_rows])
    if not (capacity := int(capacities(model, n_rows)[0])):
        return None
    role = _roles(rows, 0 * n_rows, n_rows, capacity)[1].T
    lanes = Lanes(role, np.asarray(rows.n_rows), np.asarray(0))
    plan = Grid(rows.n_rows, rows.n_rows, 1, capacity), lanes
    return lay_out(model, parameters, rows, plan, room=lambda size: 1 << (size - 1).bit_length())


def stacked(
    like: PreparedSequences,
    rows: SortedRows,
    firsts: Int[np.ndarray, " problem"],
    n_rows: Int[np.ndarray, " problem"],
) -> PreparedSequences:
    """The runs of ``rows`` that begin at ``firsts``, each `laid_out` and all stacked.

    The model has no tables, and all but the rows is taken from one problem ``like`` these.
    """
    cells, role = _roles(rows, firsts, n_rows, len(like.starts))
    y = np.pad(rows.y, ((0, 0), (0, 1)), constant_values=np.nan)[:, cells]
    each = jax.tree.map(lambda part: np.broadcast_to(part, (len(cells), *np.shape(part))), like)
    return replace(
        each,
        lanes=each.lanes._replace(role=role[..., None], n_steps=n_rows),
        y=np.moveaxis(y, 0, 1)[..., None],
        starts=(role != STARTS).astype(np.int32)[..., None],
    )
