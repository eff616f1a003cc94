"""A filter that takes rows as they arrive."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool, Float
from scipy.special import logsumexp

from ppl_models.core.arrays import IMPOSSIBLE, bucket
from ppl_models.core.errors import DataError, listed, plain
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, over_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences, lay_out
from ppl_models.hmm.data.reading import read_frame
from ppl_models.hmm.kernel import lanes, streaming
from ppl_models.hmm.results import queries
from ppl_models.tables import columns, labels
from ppl_models.tables.keys import key_text

_FIRST_AGES = 64


class _Seen(NamedTuple):
    """All that is kept of a sequence: its message under each draw, and the rows still needed."""

    messages: Float[np.ndarray, "draw history age"]
    last_rows: pd.DataFrame


def _carry_on(
    draw: tuple[Values, Array], data: PreparedSequences, owner: Array, is_new: Array
) -> streaming.Carried:
    return streaming.carry_on(queries.unweighted(draw[0], data), draw[1], owner, is_new)


class Filter:
    """The state probabilities of sequences that are still growing. `HMMFit.filter` makes one.

    Attributes
    ----------
    log_likelihood : float
        The sum over the rows so far of `HMMFit.score_samples`.
    """

    def __init__(self, fitted: BoundSequences, draws: Values) -> None:
        self._fitted, self._draws, self._model = fitted, draws, fitted.model
        self._seen: dict[Any, _Seen] = {}
        self.log_likelihood = 0.0

    def __repr__(self) -> str:
        return (
            f"<Filter of {len(self._seen):,} sequences, log-likelihood {self.log_likelihood:.3f}>"
        )

    def update(self, rows: Any) -> pd.DataFrame:
        """Take in further rows, and return their filtered state probabilities.

        ``rows`` is any data that the model reads, or a single row: a dict, a frame's row or a
        value. They may belong to any sequences, old or new, and must follow those sequences'
        earlier rows. If they are refused, the filter stays as it was.
        """
        frame = read_frame(self._model, self._as_rows(rows), training=False)
        bound, n_old = self._with_last_rows(frame)
        sequences, is_new = bound.sequences, _new_steps(bound, n_old)
        keys = [key_text(key) for key in sequences.ids]
        carried = self._run(bound, keys, is_new)
        evidence = logsumexp(carried.evidence[:, : len(is_new)], 0) - np.log(len(carried.evidence))
        if not np.isfinite(evidence[is_new]).all():
            row = sequences.rows[np.argmax(is_new & ~np.isfinite(evidence))]
            raise DataError(
                f"Row {plain(frame.index[max(row - n_old, 0)])!r} is impossible under these "
                "parameters, given the earlier rows."
            )

        n_kept = max(self._model.longest_lag, 1)
        owners = sequences.with_rows(sequences.owner)
        own_rows = np.split(
            sequences.with_rows(sequences.rows), np.cumsum(np.bincount(owners))[:-1]
        )
        for i, key in enumerate(keys):
            last_rows = bound.training_data.take(own_rows[i][-n_kept:])
            self._seen[key] = _Seen(np.array(carried.messages[:, i]), last_rows)
        self.log_likelihood += float(evidence[is_new].sum())
        probabilities = sequences.unsort(np.asarray(carried.probabilities).mean(0)[: len(is_new)])
        states = pd.Index(self._model.state_labels, name="state", tupleize_cols=False)
        return pd.DataFrame(probabilities[n_old:], frame.index, states)

    def _as_rows(self, rows: Any) -> Any:
        """A single row as a frame, and anything else as it is."""
        if isinstance(rows, pd.Series) and set(self._model.columns) <= set(rows.index):
            return pd.DataFrame([rows.to_dict()], [rows.name or 0])
        if isinstance(rows, Mapping) and not any(map(np.ndim, rows.values())):
            return pd.DataFrame([dict(rows)])
        return [rows] if rows is None or np.isscalar(rows) else rows

    def _with_last_rows(self, frame: pd.DataFrame) -> tuple[BoundSequences, int]:
        """Bind the stored last rows and then ``frame``. Also returns how many were stored."""
        model, ids = self._model, self._fitted.on_rows(frame).sequences.ids
        if model.sequence is None and len(ids) > 1:
            raise DataError("To filter several sequences, name their key in the model's sequence=.")
        if model.subject is not None:
            subjects = frame[model.subject]
            is_unknown = labels.positions_in(self._fitted.encoding.subjects, subjects) < 0
            remedy = (
                "A filter needs the subject's own effects: fit the model with some of its rows."
            )
            columns.refuse_rows(subjects, is_unknown, "has a new subject", remedy)
        keys = map(key_text, ids if model.sequence is not None else [0])
        earlier = [self._seen[key].last_rows for key in keys if key in self._seen]
        joined = pd.concat([*earlier, frame], ignore_index=True)
        if model.weights in joined:
            joined = joined.drop(columns=model.weights)
        return self._fitted.on_rows(joined), len(joined) - len(frame)

    def _run(
        self, bound: BoundSequences, keys: list[Any], is_new: Bool[np.ndarray, " position"]
    ) -> streaming.Carried:
        model, plan = self._model, lanes.one_lane(bound.rows.lengths)
        data = lay_out(model, bound.parameters, bound.rows, plan)
        steps = [plan[0].to_cells(part, 0)[:, 0] for part in (bound.sequences.owner, is_new)]
        earlier = {i: self._seen[key].messages for i, key in enumerate(keys) if key in self._seen}
        n_ages = max((own.shape[-1] for own in earlier.values()), default=1)
        n_ages = max(n_ages, _FIRST_AGES) if model.dwell else 1
        while True:
            shape = count_draws(self._draws), bucket(len(keys), 1), model.n_histories, n_ages
            messages = np.full(shape, IMPOSSIBLE)
            for i, own in earlier.items():
                messages[:, i, :, : own.shape[-1]] = own
            carried = over_draws(_carry_on, (self._draws, messages), data, *steps)
            if not carried.needs_older.any():
                return carried
            n_ages *= 4


def _new_steps(bound: BoundSequences, n_old: int) -> Bool[np.ndarray, " position"]:
    """The sorted positions after each sequence's last old row. The old rows come first."""
    sequences, positions = bound.sequences, np.arange(len(bound.sequences.rows))
    is_old = sequences.rows < n_old
    has_old_row = is_old if sequences.has_row is None else is_old & sequences.has_row
    last_old = np.maximum.reduceat(np.where(has_old_row, positions, -1), sequences.starts)
    is_new = positions > last_old[sequences.owner]
    if (late := ~is_new & ~is_old).any():
        which = listed(map(plain, sequences.ids[np.unique(sequences.owner[late])]))
        raise DataError(
            f"Some rows of sequence {which} are earlier in {bound.model.sorted_by!r} than rows "
            "that the filter has already taken. Rows must arrive in order."
        )
    return is_new
