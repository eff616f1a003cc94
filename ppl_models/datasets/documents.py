"""Simulated corpora with planted topics."""

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_count, require_room
from ppl_models.core.limits import MAX_TOKENS
from ppl_models.datasets.simulated import Simulated
from ppl_models.inference.engines import random_state
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.responses import Labelled
from ppl_models.topics.model import LDA, SupervisedLDA


def simulate_corpus(
    n_documents: int = 300,
    n_words: int = 60,
    n_topics: int = 3,
    *,
    length: float = 60,
    n_responses: int = 0,
    missing: float = 0.0,
    noise: float = 0.3,
    alpha: float = 0.3,
    beta: float = 0.2,
    seed: int = 0,
) -> Simulated:
    """Simulate documents from a topic model, with responses if ``n_responses`` asks for them.

    ``data`` is a `Corpus`, or with responses the pair ``(corpus, y)``. ``states`` holds each
    document's commonest topic.

    Parameters
    ----------
    n_documents, n_words, n_topics : int
    length : float
        The mean of a document's Poisson number of tokens.
    n_responses : int
        How many normal responses each document has. Their coefficients are standard normal.
    missing, noise : float
        The share of the responses that are NaN, and the sd of their noise.
    alpha, beta : float
        The Dirichlet concentrations of the documents' proportions and of the topics.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> corpus, y = ppl.datasets.simulate_corpus(20, 50, n_responses=2).data
    >>> corpus.shape, y.shape
    ((20, 50), (20, 2))
    """
    for name, count in (("n_documents", n_documents), ("n_words", n_words)):
        require_count(name, count)
    require_count("n_responses", n_responses, 0)
    if not 0 <= missing <= 1 or not length > 0 or not noise > 0:
        raise DataError("missing must lie between 0 and 1, and length and noise be positive.")
    require_room(
        "Documents x length", n_documents * max(length, 1), MAX_TOKENS, "Simulate in parts."
    )
    require_room("Topics x words", n_topics * n_words, MAX_TOKENS, "Use fewer words.")
    # Checks the sizes and concentrations before anything is drawn.
    LDA(n_topics, alpha, beta)
    rng = random_state(seed)
    words = [f"w{i:0{len(str(n_words - 1))}d}" for i in range(n_words)]
    topics = pd.DataFrame(rng.dirichlet(np.full(n_words, beta), n_topics), columns=words)
    known = {"topics": topics, "alpha": alpha, "beta": beta}
    names = [f"y{j}" for j in range(n_responses)]
    if names:
        coef = pd.DataFrame(rng.normal(size=(n_topics, n_responses)), columns=names)
        known |= {"coef": coef, "sigma": noise}
    truth = (SupervisedLDA if names else LDA)(n_topics).with_params(**known)
    drawn = truth.bound.draw(truth.values, rng.poisson(length, n_documents), rng)
    corpus, states = Corpus(drawn.counts, words), pd.Series(drawn.zbar.argmax(1), name="topic")
    y = pd.DataFrame(np.where(rng.random(drawn.y.shape) < missing, np.nan, drawn.y), columns=names)
    return Simulated(Labelled(corpus, y) if names else corpus, truth, states)
