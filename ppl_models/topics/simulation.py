"""Draw documents and responses from known parameters, without a dense documents x words array."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float

from ppl_models.core.parameters import Values


class SimulatedDocuments(NamedTuple):
    counts: scipy.sparse.csr_array
    zbar: Float[np.ndarray, "document topic"]
    y: Float[np.ndarray, "document response"]


def dirichlet_weights(
    concentration: Float[np.ndarray, "row entry"],
    free: Bool[np.ndarray, "row entry"],
    count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "count row entry"]:
    """Rows whose ``free`` entries, divided by their sum, are draws from a Dirichlet.

    Where every concentration of a row is tiny, its Gamma variates could all underflow. Such rows
    are drawn in log space, as log Gamma(a) = log Gamma(a + 1) - Exponential(1) / a.
    """
    is_tiny = free.any(1) & ~(free & (concentration >= 1)).any(1)
    weights = rng.standard_gamma(concentration + is_tiny[:, None], (count, *concentration.shape))
    boosted = weights[:, is_tiny]
    with np.errstate(divide="ignore"):
        logs = np.log(boosted) - rng.standard_exponential(boosted.shape) / concentration[is_tiny]
    logs = np.where(free[is_tiny], logs, -np.inf)
    weights[:, is_tiny] = np.exp(logs - logs.max(-1, keepdims=True))
    return weights


def draw_documents(
    values: Values, lengths: np.ndarray, rng: np.random.Generator
) -> SimulatedDocuments:
    """An empty document's zbar is its proportions."""
    proportions = rng.dirichlet(values["alpha"], len(lengths))
    assigned = rng.multinomial(lengths, proportions)
    documents = [np.repeat(np.arange(len(lengths)), column) for column in assigned.T]
    words = [
        rng.choice(len(topic), len(owners), p=topic / topic.sum())
        for topic, owners in zip(values["topics"], documents, strict=True)
    ]
    cells = np.concatenate(documents), np.concatenate(words)
    shape = len(lengths), values["topics"].shape[1]
    counts = scipy.sparse.coo_array((np.ones(len(cells[0]), np.int32), cells), shape).tocsr()
    zbar = np.where(lengths[:, None] > 0, assigned / np.maximum(lengths, 1)[:, None], proportions)
    if "coef" not in values:
        return SimulatedDocuments(counts, zbar, zbar[:, :0])
    return SimulatedDocuments(counts, zbar, rng.normal(zbar @ values["coef"], values["sigma"]))
