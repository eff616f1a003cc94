"""Rank topic models by the perplexity of documents that their fits have not seen."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.inference import engines
from ppl_models.topics.results.documents import completion
from ppl_models.topics.results.queries import TopicQueries

# A fold is a fifth of the documents. Folds are held out in turn until so many have been scored.
_FOLDS, _ENOUGH_DOCUMENTS = 5, 200


def _folds(lengths: np.ndarray, seed: int | None) -> list[np.ndarray]:
    usable = engines.random_state(seed).permutation(np.flatnonzero(lengths > 1))
    if len(usable) < _FOLDS:
        raise DataError(
            f"Held-out perplexity needs at least {_FOLDS} documents of two or more tokens. Use "
            "criterion='bic'."
        )
    count = -(-_ENOUGH_DOCUMENTS * _FOLDS // len(usable))
    return [np.sort(fold) for fold in np.array_split(usable, _FOLDS)[:count]]


def _held_out(fit: TopicQueries, fold: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
    """`completion` of these documents, by a fit to the others. Words that it lacks are dropped."""
    bound = fit.bound
    train = bound.subset(np.delete(np.arange(len(bound.corpus)), fold))
    # MAP and NUTS start from EM's estimate, and predict no differently.
    method = "svi" if fit.method == "svi" else "em"
    known = set(engines.options_of(method, bound.engines)) - {"checkpoint", "init"}
    own = {name: options[name] for name in known & options.keys() if method == fit.method}
    values = engines.run(train, method, options["seed"], options["progress"], **own).values
    seen, test = train.corpus.frequencies > 0, bound.subset(fold)
    counts = test.corpus.counts.multiply(seen).tocsr()
    return completion(test.with_documents(replace(test.corpus, counts=counts), None), values, seen)


def by_perplexity(
    fits: Mapping[Hashable, TopicQueries], options: Mapping[str, Any]
) -> pd.DataFrame:
    """The table of `ppl.select`, best first. Every model is scored on the same tokens."""
    first = next(iter(fits.values())).bound
    folds = _folds(first.corpus.lengths, options["seed"])
    found = [np.hstack([_held_out(fit, fold, options) for fold in folds]) for fit in fits.values()]
    scores, n_tokens = np.array(found)[:, 0], found[0][1].sum()
    if not n_tokens:
        raise DataError("The held-out documents share no words with the others.")
    perplexity = np.exp(-scores.sum(1) / n_tokens)
    behind = scores - scores[perplexity.argmin()]
    has_pairs = first.known.sum() > 1
    table = pd.DataFrame(
        {
            "perplexity": perplexity,
            "perplexity_diff": perplexity - perplexity.min(),
            "dse": perplexity * behind.std(1) * behind.shape[1] ** 0.5 / n_tokens,
            "coherence": [fit.coherence().mean() if has_pairs else np.nan for fit in fits.values()],
        },
        pd.Index(list(fits)),
    )
    return table.sort_values("perplexity", kind="stable")
