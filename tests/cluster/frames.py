"""Small data for each family, and ways to cut it into partitions."""

from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

import ppl_models as ppl


def cut(frame, *edges):
    """Partitions that begin at these rows; a repeated edge makes an empty one."""
    edges = [0, *edges, len(frame)]
    pieces = [dask.delayed(frame.iloc[a:b]) for a, b in pairwise(edges)]
    return dd.from_delayed(pieces, meta=frame.iloc[:0])


def panel():
    """The symbol "skipped" and the level "c" occur only in the last rows."""
    frame = ppl.datasets.simulate_panel(12, 40).data
    frame.loc[475:, "answer"] = "skipped"
    frame.loc[[7, 200], "rt"] = np.nan
    return frame.assign(
        site=np.where(frame["subject"] == 11, "c", np.where(frame["subject"] % 2, "a", "b"))
    )


def clusters():
    rng, (frame, _, states) = np.random.default_rng(0), ppl.datasets.simulate_clusters(400)
    frame.loc[[5, 399], "x2"] = np.nan
    known = states.map({0: "left", 1: "middle", 2: "right"}).where(frame.index >= 380)
    return frame.assign(times=rng.integers(1, 4, len(frame)), kind=known)


def triplets():
    corpus, y = ppl.datasets.simulate_corpus(80, 30, n_responses=2, missing=0.2).data
    cells = corpus.counts.tocoo()
    frame = pd.DataFrame({"d": cells.row, "v": corpus.words[cells.col], "c": cells.data})
    frame.loc[len(frame)] = 79, "rare", 2
    return frame, y


def assert_same_fit(ours, wanted):
    for name, value in wanted.params.items():
        assert ours.params[name].coords.equals(value.coords)
        np.testing.assert_allclose(ours.params[name], value, rtol=0, atol=1e-8, err_msg=name)
    np.testing.assert_allclose(ours.history, wanted.history, rtol=1e-11)
    np.testing.assert_allclose(
        [ours.log_likelihood, ours.bic], [wanted.log_likelihood, wanted.bic], rtol=1e-10
    )
