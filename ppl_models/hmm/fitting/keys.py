"""Read the rows of every key at once, for a model whose channels the kernel evaluates itself."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import Tree
from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.hmm.data import gaps
from ppl_models.hmm.data.encoding import Reader, SequenceEncoding
from ppl_models.hmm.data.reading import read_frame
from ppl_models.hmm.data.rows import SortedRows
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.fitting import one_lane
from ppl_models.hmm.parameterisation import Parameterisation
from ppl_models.hmm.problem import BoundHMM
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.inference.batch import FEWEST_SIDE_BY_SIDE, Batch
from ppl_models.inference.stacked import ProblemStack
from ppl_models.observations.family import profile_of_samples
from ppl_models.tables import columns, suspects
from ppl_models.tables.distinct import distinct_rows
from ppl_models.tables.keys import key_codes
from ppl_models.workflow.keys import KeyedProblems

type Positions = Int[np.ndarray, " chosen"]


def bind_each(model: MarkovSpecification, data: Any, by: Any) -> KeyedProblems | None:
    """Bind the model to every key's rows in one pass, with the same result as one by one.

    Returns None where the keys must be read one by one: for formulas, channels with tables and
    fixed symbols, and for data that is refused or has holes.
    """
    if (
        model.formulas
        or model.time is not None
        or model.known is not None
        or model.weights is not None
        or not all(channel.is_fused for channel in model.channels)
        or any(c.family.is_symbolic and c.name("probs") in model.fixed for c in model.channels)
    ):
        return None
    codes, keys = key_codes(data, by)
    try:
        keyed = KeyedSequences(model, columns.select(data, model.columns), codes, keys)
    except DataError:
        return None
    return None if keyed.has_holes else KeyedProblems(by, keys, keyed.bind, keyed.stacks)


class KeyedSequences:
    """The sequences of all the ``keys``, of which ``codes`` gives each row's.

    Keys with values that may earn an error or a warning are set aside, to be read alone. The rest
    are *plain*, and are numbered in order.
    """

    def __init__(
        self,
        model: MarkovSpecification,
        frame: pd.DataFrame,
        codes: Int[np.ndarray, " row"],
        keys: Sequence[Hashable],
    ) -> None:
        frame, sizes = frame.iloc[np.argsort(codes, kind="stable")], np.bincount(codes)
        edges, is_plain = np.append(0, np.cumsum(sizes)), _are_plain(model, frame, sizes)
        self._model = model
        self._aside = {keys[i]: frame.iloc[slice(*edges[i : i + 2])] for i in _where(~is_plain)}
        self._keys = [keys[i] for i in _where(is_plain)]
        self._position = {key: i for i, key in enumerate(self._keys)}
        if self._aside:
            frame, sizes = frame[np.repeat(is_plain, sizes)], sizes[is_plain]
        self._frame, self._sizes = read_frame(model, frame, training=True), sizes
        self._edges, owner = np.append(0, np.cumsum(sizes)), np.repeat(np.arange(len(sizes)), sizes)
        sequences = Sequences.of(self._frame, model.sequence, model.order, within=owner)
        self._sequence_edges = np.searchsorted(sequences.starts, self._edges)
        reader = Reader(model, self._frame, sequences)
        self._whole = reader.learn(model.fixed, gaps.clock_of(sequences, model.gaps))
        self._rows = reader.read(self._whole)
        self._alphabets = [self._symbols_used(i, owner) for i in range(len(model.channels))]
        self._like: dict[Hashable, Parameterisation] = {}

    @property
    def has_holes(self) -> bool:
        return bool(self._whole.clock and self._whole.clock.n_holes)

    def _symbols_used(self, position: int, owner: np.ndarray) -> Bool[np.ndarray, "key symbol"]:
        """Which of a channel's symbols each key has: those that it shows, unless declared."""
        channel, symbols = self._model.channels[position], self._whole.profiles[position].symbols
        used, y = np.zeros((len(self._keys), len(symbols)), bool), self._rows.y[channel.offset]
        is_declared = isinstance(self._frame[channel.columns[0]].dtype, pd.CategoricalDtype)
        if is_declared or not symbols:
            return ~used
        used[owner[~np.isnan(y)], y[~np.isnan(y)].astype(int)] = True
        return used

    def _recoded(self, y: Float[np.ndarray, "column ..."], i: int) -> np.ndarray:
        """Observations with their symbols numbered as key ``i`` alone would number them."""
        y = y.copy()
        for channel, alphabets in zip(self._model.channels, self._alphabets, strict=True):
            if not alphabets[i].all():
                column = y[channel.offset]
                seen = ~np.isnan(column)
                column[seen] = (np.cumsum(alphabets[i]) - 1)[column[seen].astype(int)]
        return y

    def bind(self, key: Hashable) -> BoundHMM:
        """The model bound to one key's rows."""
        model, whole = self._model, self._whole
        if key in self._aside:
            return BoundHMM.learn(model, self._aside[key], {})
        i = self._position[key]
        span = slice(*self._edges[i : i + 2])
        y, profiles = self._recoded(self._rows.y[:, span], i), []
        for channel, profile, used in zip(
            model.channels, whole.profiles, self._alphabets, strict=True
        ):
            symbols = tuple(profile.symbols[code] for code in _where(used[i]))
            profiles.append(channel.family.profile(Parts([(y[channel.span].T, {})]), symbols))
        lengths = self._rows.lengths[slice(*self._sequence_edges[i : i + 2])]
        clock = whole.clock
        if clock and clock.n_intervals:
            clock = replace(clock, n_intervals=y.shape[1] - len(lengths))
        encoding = replace(whole, profiles=tuple(profiles), clock=clock)
        alphabet = tuple(profile.symbols for profile in profiles)
        bound = BoundHMM(model, encoding, self._frame.iloc[span])
        bound.parameterisation = Parameterisation(model, encoding, like=self._like.get(alphabet))
        bound.rows = SortedRows(lengths, y, self._rows.tables)
        self._like.setdefault(alphabet, bound.parameterisation)
        return bound

    def stacks(self) -> Iterator[tuple[list[Hashable], ProblemStack]]:
        """Plain keys with the same symbols and of about the same size, where there are many."""
        if any(channel.shared for channel in self._model.channels):
            return
        capacities = one_lane.capacities(self._model, self._sizes)
        kinds = distinct_rows([capacities, *(used for used in self._alphabets if used.size)])[1]
        for kind in _where(np.bincount(kinds, capacities > 0) >= FEWEST_SIDE_BY_SIDE):
            chosen = np.flatnonzero(kinds == kind)
            # A call is as slow as its longest key.
            chosen = chosen[np.argsort(self._sizes[chosen], kind="stable")]
            try:
                stack = self._stack(chosen)
            except DataError:
                continue
            yield [self._keys[i] for i in chosen.tolist()], stack

    def _stack(self, chosen: Positions) -> ProblemStack:
        model, first = self._model, self.bind(self._keys[chosen[0]])
        offered = first.side_by_side()
        assert offered is not None
        step, like = offered
        data = one_lane.stacked(like, self._rows, self._edges[chosen], self._sizes[chosen])
        y = np.moveaxis(self._recoded(np.moveaxis(data.y, 1, 0), chosen[0]), 0, 1)
        profiles = tuple(
            profile
            if channel.family.is_symbolic
            else profile_of_samples(y[:, channel.offset, :, 0])
            for channel, profile in zip(model.channels, first.encoding.profiles, strict=True)
        )
        encoding = SequenceEncoding(profiles, {})
        parameters = Parameterisation(model, encoding, like=first.parameterisation).parameters
        data = replace(data, y=y, parameters=_by_key(parameters, like.parameters, len(chosen)))
        return ProblemStack(Batch(step, data, side_by_side=True), parameters)


def _where(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _by_key(parameters: Tree, like: Tree, n_keys: int) -> Tree:
    """Reshape parameters that are scaled to all keys into a stack of ones shaped as ``like``."""
    leaves, structure = jax.tree.flatten(like)
    stacked = (
        np.broadcast_to(own, (n_keys, *np.shape(one)))
        if np.ndim(own) == np.ndim(one)
        else own.reshape(n_keys, *np.shape(one))
        for own, one in zip(jax.tree.leaves(parameters), leaves, strict=True)
    )
    return jax.tree.unflatten(structure, stacked)


def _are_plain(
    model: MarkovSpecification, frame: pd.DataFrame, sizes: Int[np.ndarray, " key"]
) -> Bool[np.ndarray, " key"]:
    """Whether each key has several rows, values in every channel, and no suspect ones."""
    firsts, is_plain = np.cumsum(sizes) - sizes, sizes > 1
    for channel in model.channels:
        column = frame[channel.columns[0]]
        is_plain &= np.logical_or.reduceat(column.notna().to_numpy(), firsts)
        if not channel.family.is_symbolic:
            columns.require_numeric(column)
            values = column.to_numpy(float, na_value=np.nan)
            for end in (np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)):
                is_plain &= np.isfinite(end) & ~suspects.are_codes(end)
    return is_plain
