"""A key for each document, as ``by=`` gives them, and each key's documents."""

from collections.abc import Hashable
from typing import Any

import pandas as pd

from ppl_models.core.errors import DataError, listed
from ppl_models.tables import columns, containers
from ppl_models.tables.keys import Key, Share, key_names, key_rows
from ppl_models.topics.corpus.axes import per_document
from ppl_models.topics.corpus.counts import Corpus
from ppl_models.topics.corpus.matching import grown_to
from ppl_models.topics.corpus.responses import match_responses


def shares_of_documents(
    corpus: Corpus, by: Any, y: Any, covariates: Any
) -> tuple[Key, dict[Hashable, Share]]:
    """The name of the keys, and each key's documents with their responses and covariates.

    ``by`` names columns of the covariates, or else holds the keys themselves.
    """
    tables = {}
    if y is not None:
        corpus, tables["y"] = match_responses(corpus, y)  # type: ignore[assignment]
    if covariates is not None:
        corpus, tables["covariates"] = _by_document(corpus, covariates, "covariates")
    table = tables.get("covariates", corpus.covariates)
    if not _names_columns(by, table, len(corpus)):
        corpus, table = _by_document(corpus, by, "by")
        names = ["key"] if table.columns.tolist() == [0] else table.columns.tolist()
        table, by = table.set_axis(names, axis=1), names[0] if len(names) == 1 else names
    elif table is None:
        raise DataError(
            f"by= names {listed(key_names(by))}, but there are no covariates. Pass covariates= "
            "with a row per document, or give by= a key for each document."
        )
    return by, {
        key: Share(rows, corpus[rows], {name: each.iloc[rows] for name, each in tables.items()})
        for key, rows in key_rows(table, by).items()
    }


def _by_document(corpus: Any, given: Any, name: str) -> tuple[Any, pd.DataFrame]:
    given = pd.Series(given) if isinstance(given, list | tuple | pd.Categorical) else given
    corpus = grown_to(corpus, len(containers.read(given)[0]))
    return corpus, per_document(given, corpus.documents, name)


def _names_columns(by: Any, table: pd.DataFrame | None, n_documents: int) -> bool:
    """A list holds names, unless it is as long as the corpus and the covariates lack one."""
    if not isinstance(by, list | tuple):
        return columns.is_name(by)
    return len(by) < n_documents or (table is not None and all(columns.has(table, x) for x in by))
