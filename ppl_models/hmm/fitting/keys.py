"""Bind one plain model per key without going through pandas once per key."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.hmm.data import gaps
from ppl_models.hmm.data.encoding import Reader, SequenceEncoding
from ppl_models.hmm.data.reading import read_frame
from ppl_models.hmm.data.rows import SortedRows, is_fused
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.parameterisation import Parameterisation
from ppl_models.hmm.problem import BoundHMM
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.tables.keys import key_codes


def bind_each(model: MarkovSpecification, data: Any, by: Any) -> dict[Hashable, BoundHMM] | None:
    """What binding each key's rows alone would give, or None where that must really be done.

    That is so for models with formulas or tables, and when some key's data is bad or has holes.
    """
    if (
        model.formulas
        or model.time is not None
        or model.known is not None
        or model.weights is not None
        or not all(map(is_fused, model.channels))
    ):
        return None
    codes, keys = key_codes(data, by)
    grouped = np.argsort(codes, kind="stable")
    try:
        frame, codes = read_frame(model, data, training=True).iloc[grouped], codes[grouped]
        sequences = Sequences.of(frame, model.sequence, model.order, within=codes)
        clock = gaps.clock_of(sequences, model.gaps)
        if clock and clock.n_holes:
            return None
        reader = Reader(model, frame, sequences)
        whole = reader.learn(model.fixed, clock)
        rows = reader.read(whole)
    except DataError:
        return None
    declared = [
        isinstance(frame[c.columns[0]].dtype, pd.CategoricalDtype) or c.name("probs") in model.fixed
        for c in model.channels
    ]
    edges = np.searchsorted(codes, np.arange(len(keys) + 1))
    sequence_edges = np.searchsorted(sequences.starts, edges)
    shared: dict[Any, Parameterisation] = {}
    bound = {}
    for i, key in enumerate(keys):
        y, profiles = rows.y[:, edges[i] : edges[i + 1]].copy(), []
        for channel, profile, is_declared in zip(
            model.channels, whole.profiles, declared, strict=True
        ):
            column, symbols = y[channel.offset], profile.symbols
            if symbols and not is_declared:
                present = ~np.isnan(column)
                used, column[present] = np.unique(column[present], return_inverse=True)
                if not len(used):
                    return None
                symbols = tuple(symbols[int(code)] for code in used)
            profiles.append(channel.family.profile(Parts([(column[:, None], {})]), symbols))
        encoding = SequenceEncoding(tuple(profiles), {}, clock=clock)
        alphabet = tuple(profile.symbols for profile in profiles)
        parameterisation = Parameterisation(model, encoding, like=shared.get(alphabet))
        shared.setdefault(alphabet, parameterisation)
        bound[key] = own = BoundHMM(model, encoding, frame.iloc[edges[i] : edges[i + 1]])
        lengths = sequences.lengths[sequence_edges[i] : sequence_edges[i + 1]]
        own.parameterisation, own.rows = parameterisation, SortedRows(lengths, y, rows.tables)
    return bound
