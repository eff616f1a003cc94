"""Rank a topic's words, and score how well they go together."""

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

RANKINGS = {"probability": 1.0, "relevance": 0.6, "frex": 0.5}


def word_scores(
    topics: Float[np.ndarray, "topic word"], marginal: np.ndarray, method: str, weight: float
) -> Float[np.ndarray, "topic word"]:
    """``weight`` is the share given to a word's probability, as against its being special."""
    if method == "probability":
        return topics
    topics = np.maximum(topics, 1e-300)
    if method == "relevance":
        return np.log(topics) - (1 - weight) * np.log(np.maximum(marginal, 1e-300))
    from scipy.stats import rankdata

    frequency, exclusivity = (
        rankdata(part, "max", axis=1) / topics.shape[1] for part in (topics, topics / topics.sum(0))
    )
    return 1 / (weight / frequency + (1 - weight) / exclusivity)


def largest(scores: Float[np.ndarray, "row item"], n: int) -> Int[np.ndarray, "row rank"]:
    """The best ``n`` items of each row, best first; of equals, the earlier."""
    return np.argsort(-scores, 1, kind="stable")[:, :n]


def npmi(counts: scipy.sparse.csr_array, top: Int[np.ndarray, "topic rank"]) -> np.ndarray:
    """Each topic's mean normalised pointwise mutual information over pairs of its ``top`` words.

    Two words that share no document score -1, and so does a word that is in none.
    """
    used, places = np.unique(top, return_inverse=True)
    present = (counts[:, used] > 0).astype(np.float64).tocsc()
    first, second = np.triu_indices(top.shape[1], 1)
    scores = []
    for columns in places.reshape(top.shape):
        together = (present[:, columns].T @ present[:, columns]).toarray() / counts.shape[0]
        joint, alone = together[first, second], together.diagonal()
        pairs = np.where(joint > 0, 1.0, -1.0)
        between = (joint > 0) & (joint < 1)
        independent = (alone[first] * alone[second])[between]
        pairs[between] = np.log(independent) / np.log(joint[between]) - 1
        scores.append(pairs.mean())
    return np.array(scores)
