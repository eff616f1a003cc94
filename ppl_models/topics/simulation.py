"""Draw documents and responses from known parameters, without a dense documents x words array."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float
from scipy.special import softmax

from ppl_models.core.parameters import Values
from ppl_models.topics.responses import Groups, draw_responses


class SimulatedDocuments(NamedTuple):
    counts: scipy.sparse.csr_array
    zbar: Float[np.ndarray, "document topic"]
    y: Float[np.ndarray, "document response"]


def dirichlet_rows(
    concentration: Float[np.ndarray, "*row entry"], rng: np.random.Generator
) -> Float[np.ndarray, "*row entry"]:
    """One draw from each row's Dirichlet.

    Under tiny concentrations the Gamma variates could all underflow, so they are drawn in log
    space, as log Gamma(a) = log Gamma(a + 1) - Exponential(1) / a.
    """
    logs = np.log(rng.standard_gamma(concentration + 1))
    return softmax(logs - rng.standard_exponential(logs.shape) / concentration, -1)


def draw_documents(
    values: Values,
    alpha: Float[np.ndarray, "#document topic"],
    groups: Groups,
    lengths: np.ndarray,
    rng: np.random.Generator,
) -> SimulatedDocuments:
    """Draw documents of these ``lengths``. An empty document's zbar is its proportions."""
    is_shared = len(alpha) == 1
    proportions = rng.dirichlet(alpha[0], len(lengths)) if is_shared else dirichlet_rows(alpha, rng)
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
    return SimulatedDocuments(counts, zbar, draw_responses(groups, values, zbar, rng))
