"""Bind one plain model per key without going through pandas once per key."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.hmm import gaps
from ppl_models.hmm.bound import BoundHMM
from ppl_models.hmm.data import Rows
from ppl_models.hmm.encoding import Encoding, Reader
from ppl_models.hmm.parameterisation import Parameterisation
from ppl_models.hmm.reading import read_frame
from ppl_models.hmm.sequences import Sequences
from ppl_models.tables.keys import key_codes

if TYPE_CHECKING:
    from ppl_models.hmm.model import MarkovModel


def bind_each(model: "MarkovModel", data: Any, by: Any) -> dict[Hashable, BoundHMM] | None:
    """What binding each key's rows alone would give, or None where that must really be done.

    That is so for models with formulas or tables, and when some key's data is bad or has holes.
    """
    if (
        model.formulas
        or model.known is not None
        or model.weights is not None
        or not all(c.is_fused for c in model.channels)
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
            own, symbols = y[channel.offset], profile.symbols
            if symbols and not is_declared:
                present = ~np.isnan(own)
                used, own[present] = np.unique(own[present], return_inverse=True)
                if not len(used):
                    return None
                symbols = tuple(symbols[int(code)] for code in used)
            profiles.append(channel.family.profile(Parts([(own[:, None], {})]), symbols))
        encoding, alphabet = (
            Encoding(tuple(profiles), {}, clock=clock),
            tuple(profile.symbols for profile in profiles),
        )
        parameterisation = Parameterisation(model, encoding, like=shared.get(alphabet))
        shared.setdefault(alphabet, parameterisation)
        own_rows = Rows(
            sequences.lengths[sequence_edges[i] : sequence_edges[i + 1]],
            y,
            rows.tables,
            None,
            None,
            None,
            None,
        )
        bound[key] = BoundHMM(model, encoding, frame.iloc[edges[i] : edges[i + 1]]).knowing(
            parameterisation=parameterisation, rows=own_rows
        )
    return bound
