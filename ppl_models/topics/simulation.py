"""Draw documents and responses from known parameters, without a dense documents x words array."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float

from ppl_models.core.parameters import Values


class Drawn(NamedTuple):
    counts: scipy.sparse.csr_array
    zbar: Float[np.ndarray, "document topic"]
    y: Float[np.ndarray, "document response"]


def draw_documents(values: Values, lengths: np.ndarray, rng: np.random.Generator) -> Drawn:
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
        return Drawn(counts, zbar, zbar[:, :0])
    return Drawn(counts, zbar, rng.normal(zbar @ values["coef"], values["sigma"]))
