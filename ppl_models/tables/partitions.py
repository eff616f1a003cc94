"""A Dask DataFrame as parts in which no sequence, document or key is cut.

Only the rows of groups that straddle partitions move. Results for them are sent back, so that
per-row results have the frame's own partitions, index and order.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask
import dask.array
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from ppl_models.core.errors import DataError, require_known
from ppl_models.execution.cluster import PartitionParts, Scattered, reduced, task
from ppl_models.execution.parts import without_rows
from ppl_models.tables import columns, labels

_KEY, _PARTITION, _ROW = _TAGS = ["__ppl_key", "__ppl_partition", "__ppl_row"]

type Query = Callable[[pd.DataFrame], pd.DataFrame | pd.Series]


def as_dask_frame(data: Any, name: Hashable) -> dd.DataFrame:
    """A Dask frame, Series or array as a frame. ``name`` names the column of a vector."""
    if isinstance(data, dask.array.Array) and data.ndim in (1, 2):
        data = dd.from_dask_array(data)
    if isinstance(data, dd.Series):
        data = data.to_frame(name)
    if not isinstance(data, dd.DataFrame):
        raise DataError(f"Partitioned data must be a Dask DataFrame, not a {type(data).__name__}.")
    return data


def joined(pieces: Sequence[Any]) -> Any:
    """Frames or Series from several partitions, whose categories may differ, as one."""
    return concat(list(pieces), uniform=True)


def _runs(frame: pd.DataFrame, together: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """A hash of the group of each run of rows that have the same one, and the runs' lengths."""
    if not (len(frame) and together):
        return np.zeros(1, np.uint64), np.array([len(frame)])
    keys, begins = columns.select(frame, together), np.arange(len(frame)) == 0
    for _, column in keys.items():
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
        values = column.to_numpy() if is_plain else pd.factorize(column)[0]
        begins[1:] |= values[1:] != values[:-1]
    each = {i: labels.hashes_of(column) for i, (_, column) in enumerate(keys[begins].items())}
    hashes = pd.util.hash_pandas_object(pd.DataFrame(each), index=False).to_numpy()
    return hashes, np.diff(np.flatnonzero(begins), append=len(frame))


def _groups(frame: pd.DataFrame, together: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of a partition's groups, and an empty list of repeats for `_merged` to fill."""
    hashes, lengths = _runs(frame, together)
    return pd.unique(hashes[lengths > 0]), np.zeros(0, np.uint64)


def _merged(*each: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Combine results of `_groups`: all the groups, and those in more than one partition."""
    seen, counts = np.unique(np.concatenate([seen for seen, _ in each]), return_counts=True)
    return seen, np.unique(np.concatenate([seen[counts > 1], *(twice for _, twice in each)]))


def _repeated(found: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return found[1]


def _straddles(
    frame: pd.DataFrame, repeated: np.ndarray, together: Sequence[Hashable]
) -> np.ndarray:
    """Which rows belong to a ``repeated`` group, one that is in several partitions."""
    hashes, lengths = _runs(frame, together)
    return np.repeat(pd.Index(hashes).isin(repeated), lengths)


def _leaving(frame: pd.DataFrame, mask: np.ndarray, i: int, together: Sequence[Hashable]) -> Any:
    """The ``mask`` rows of partition ``i``, tagged with their group, partition and position."""
    tags = np.repeat(*_runs(frame[mask], together)), np.int64(i), np.flatnonzero(mask)
    return frame[mask].assign(**dict(zip(_TAGS, tags, strict=True)))


def _staying(frame: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    """The rows outside ``mask``. In sorted data they are one slice, which needs no copy."""
    if not mask.any():
        return frame
    first, last = mask.argmin(), len(mask) - mask[::-1].argmin()
    return frame[~mask] if mask[first:last].any() else frame.iloc[first:last]


def _arrived(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows that were moved to a partition, in their original order."""
    return frame.iloc[np.lexsort((frame[_ROW], frame[_PARTITION]))]


def _as_parts(*frames: pd.DataFrame) -> PartitionParts:
    return PartitionParts(
        [frame.drop(columns=_TAGS, errors="ignore") for frame in frames if len(frame)]
    )


def _answer(frame: pd.DataFrame, query: Query, empty: Any) -> Any:
    return query(frame) if len(frame) else empty.set_axis(frame.index)


def _tagged_answer(frame: pd.DataFrame, query: Query, empty: Any) -> pd.DataFrame:
    """The query's result for moved rows, tagged with the partition and position of each."""
    answer = pd.DataFrame(_answer(frame.drop(columns=_TAGS), query, empty))
    answer = answer.set_axis(list(map(str, range(answer.shape[1]))), axis=1)
    return answer.assign(**{tag: frame[tag].to_numpy() for tag in _TAGS[1:]}).reset_index(drop=True)


def _assembled(frame: pd.DataFrame, mask: np.ndarray, back: Any, query: Query, empty: Any) -> Any:
    """A partition's result in its own order, from the rows that stayed and those sent ``back``."""
    own = _answer(_staying(frame, mask), query, empty)
    if not mask.any():
        return own
    places = np.append(np.flatnonzero(~mask), back[_ROW])
    back = back.drop(columns=_ROW)
    back = (
        back.iloc[:, 0].rename(empty.name)
        if empty.ndim == 1
        else back.set_axis(empty.columns, axis=1)
    )
    whole = pd.concat([own, back] if len(own) else [back], ignore_index=True)
    return whole.iloc[np.argsort(places)].set_axis(frame.index)


def _per_group(own: PartitionParts, query: Query, empty: Any) -> Any:
    answers = [
        answer.set_axis(labels.plain_labels(answer.index)) for answer in map(query, own.items)
    ]
    return pd.concat(answers) if answers else empty


def _frame_of(pieces: Sequence[Any], meta: Any, **options: Any) -> Any:
    """A Dask frame of delayed partitions, whose text keeps its dtype."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(list(pieces), meta, verify_meta=False, **options)


@dataclass(frozen=True, eq=False)
class Partitions:
    """The ``names`` columns of ``frame``, or all, and only the rows that ``chosen`` returns.

    Rows that agree in the ``together`` columns are one group. With none, all rows are; with None,
    every row stands alone. Nothing is computed until a result is.
    """

    frame: dd.DataFrame
    names: Sequence[Hashable] | None
    together: Sequence[Hashable] | None
    chosen: Callable[[pd.DataFrame], pd.DataFrame] | None = None

    @cached_property
    def _selected(self) -> dd.DataFrame:
        frame = self.frame
        for name in (*(self.names or ()), *(self.together or ())):
            require_known("column", name, [*frame.columns, *{frame.index.name} - {None}])
        if self.names is not None:
            frame = frame[[name for name in frame.columns if name in self.names]]
        # Dask may merge partitions when it plans, so its plan is settled before they are numbered.
        return frame.optimize()

    @cached_property
    def _pieces(self) -> list[Any]:
        pieces = self._selected.to_delayed(optimize_graph=False)
        return (
            [task(_chosen_rows, piece, query=self.chosen) for piece in pieces]
            if self.chosen
            else pieces
        )

    def _regrouped(self, pieces: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
        """Per partition, which rows leave it, and those that arrive; None if none need to."""
        if self.together is None or len(pieces) == 1:
            return None
        keys = {"together": self.together}
        repeated = task(
            _repeated, reduced(_merged, [task(_groups, piece, **keys) for piece in pieces])
        )
        masks = [task(_straddles, piece, repeated, **keys) for piece in pieces]
        leaving = [
            task(_leaving, *pair, i=i, **keys)
            for i, pair in enumerate(zip(pieces, masks, strict=True))
        ]
        moved = _frame_of(leaving, self._leaving_meta).shuffle(_KEY, shuffle_method="tasks")
        return masks, [task(_arrived, piece) for piece in moved.to_delayed()]

    @property
    def _leaving_meta(self) -> pd.DataFrame:
        """A frame without rows, with the columns and dtypes that `_leaving` gives."""
        return _leaving(without_rows(self._selected), np.zeros(0, bool), 0, ())

    def with_known_categories(self, others: Sequence[Hashable]) -> "Partitions":
        """Give each Categorical all partitions' categories, except the keys and ``others``."""
        names = {*(self.names or self.frame.columns)} - {*(self.together or ()), *others}
        unknown = [
            name
            for name, dtype in self.frame.dtypes.items()
            if name in names and dtype == "category" and not self.frame[name].cat.known
        ]
        return replace(self, frame=self.frame.categorize(unknown, index=False)) if unknown else self

    def parts(self) -> Scattered:
        """Frames of whole groups, none of them empty."""
        pieces = self._pieces
        if (moves := self._regrouped(pieces)) is None:
            return Scattered([task(_as_parts, piece) for piece in pieces])
        return Scattered(
            [
                task(_as_parts, task(_staying, piece, mask), arrived)
                for piece, mask, arrived in zip(pieces, *moves, strict=True)
            ]
        )

    def per_row(self, query: Query, empty: Any) -> Any:
        """The lazy result of a query with a row per row. ``empty`` is one without rows."""
        pieces, asked = self._pieces, {"query": query, "empty": empty}
        if (moves := self._regrouped(pieces)) is None:
            answers = [task(_answer, piece, **asked) for piece in pieces]
        else:
            sent = [task(_tagged_answer, arrived, **asked) for arrived in moves[1]]
            back = _frame_of(sent, _tagged_answer(self._leaving_meta, **asked)).set_index(
                _PARTITION, divisions=list(range(len(pieces) + 1)), shuffle_method="tasks"
            )
            answers = [
                task(_assembled, *own, **asked)
                for own in zip(pieces, moves[0], back.to_delayed(), strict=True)
            ]
        selected = self._selected
        divisions = selected.divisions if selected.known_divisions else None
        return _frame_of(answers, empty.set_axis(without_rows(selected).index), divisions=divisions)

    def per_group(self, query: Query, empty: Any) -> Any:
        """The lazy result of a query with a row per group, in no particular order."""
        if self.together and empty.index.nlevels == 1:
            rows = without_rows(self._selected)
            key = rows.get(self.together[0], rows.index)
            empty = empty.set_axis(
                pd.Index([], labels.plain_labels(key).dtype, name=empty.index.name)
            )
        answers = [task(_per_group, own, query=query, empty=empty) for own in self.parts().tasks]
        return _frame_of(answers, empty)


def _chosen_rows(frame: pd.DataFrame, query: Query) -> pd.DataFrame:
    """``query(frame)``, for a query that selects rows."""
    return query(frame) if len(frame) else frame
