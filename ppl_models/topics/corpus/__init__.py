"""Read texts, tokens, triplets and matrices into a `Corpus`, and match responses to it."""

from ppl_models.topics.corpus.counts import Corpus

__all__ = ["Corpus"]
