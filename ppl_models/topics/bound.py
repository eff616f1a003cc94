"""A topic model bound to a corpus: how it reads documents, and what engines and fits ask of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Float

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Layout, Parameter, Values
from ppl_models.core.parameters.specification import axis_labels
from ppl_models.execution.checkpoints import signature
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.inference.ordering import by_entries, parameter_of
from ppl_models.regression.terms import parse
from ppl_models.results.bound import BoundModel, digest
from ppl_models.results.densities import log_priors_at
from ppl_models.tables import containers
from ppl_models.topics import priors, programs
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.matching import with_covariates
from ppl_models.topics.corpus.reading import in_vocabulary, unpack
from ppl_models.topics.corpus.responses import Responses, match_responses
from ppl_models.topics.corpus.texts import are_texts
from ppl_models.topics.corpus.totals import CorpusTotals, corpus_of
from ppl_models.topics.kernel import queries
from ppl_models.topics.kernel.tiles import Tiler
from ppl_models.topics.parameters import TopicOrder
from ppl_models.topics.prevalence import COEF, Prevalence, concentrations
from ppl_models.topics.responses import Groups
from ppl_models.topics.simulation import SimulatedDocuments, draw_documents
from ppl_models.topics.specification import SupervisedSpecification, TopicSpecification

MAX_TOPIC_ENTRIES = 100_000_000
# Where alpha and beta start, and what they are when known parameters leave them out.
_STARTING = {"alpha": 0.5, "beta": 0.1, "level_width": 1.0}
_ASSUMED = {"alpha": 0.1, "beta": 0.01}
# The most topics x (nonzeros + words) that is worth a pair of starts.
_START_BUDGET = 2.5e6


def _log_priors(values: Values, parameters: Mapping[str, Parameter]) -> Values:
    return log_priors_at(values, programs.conditional_priors(parameters, values))


@dataclass(eq=False)
class BoundTopics(BoundModel):
    """A topic model with its vocabulary, and any documents.

    ``source`` is the corpus and ``table`` its responses, as numbers. ``known`` marks the ``words``
    seen in training. ``responses`` and ``prevalence`` say how responses and covariates are read.
    """

    model: TopicSpecification[Any]
    words: pd.Index
    known: np.ndarray
    responses: Responses | None
    source: Corpus | CorpusTotals | None
    table: pd.DataFrame | None
    prevalence: Prevalence | None = None

    label_noun = "topic"
    program = staticmethod(programs.program)
    draw_prior = staticmethod(programs.draw_prior)

    @classmethod
    def learn(
        cls,
        model: TopicSpecification[Any],
        corpus: Corpus | CorpusTotals | None,
        y: Any,
        given: Mapping[str, Any],
        covariates: Any = None,
    ) -> Self:
        """Bind ``model`` to training data, or else to the words and responses in ``given``."""
        tables, table, responses = {**model.fixed, **given}, None, None
        if isinstance(corpus, Corpus) and "topics" not in tables:
            corpus = corpus.with_equal_words_merged()
        family = model.family if isinstance(model, SupervisedSpecification) else None
        if y is not None and corpus is not None:
            model.require_responses()
            corpus, frame = match_responses(corpus, y)
            has_sigma = "sigma" in tables or (
                isinstance(model.priors, Mapping) and "sigma" in model.priors
            )
            used = corpus.lengths > 0
            responses, table = Responses.learn(frame, used, family, has_sigma=has_sigma)
        elif "coef" in tables:
            n_widths = np.size(tables.get("level_width", ()))
            responses = Responses.without_data(_columns("coef", tables["coef"]), family, n_widths)
        prevalence = None
        if corpus is not None:
            corpus = _with_covariates(model, corpus, covariates)
        if model.prevalence is not None:
            if corpus is not None and corpus.covariates is None:
                raise _no_covariates(model)
            prevalence = Prevalence.learn(model.prevalence, corpus.covariates if corpus else None)
        words = _columns("topics", tables.get("topics")) if corpus is None else corpus.words
        if model.n_topics * len(words) > MAX_TOPIC_ENTRIES:
            raise DataError(
                f"{model.n_topics:,} topics x {len(words):,} words is more than the limit of "
                f"{MAX_TOPIC_ENTRIES:,}. Use fewer topics, or drop rare words."
            )
        known = np.ones(len(words), bool)
        if corpus is not None and "topics" not in tables:
            known = corpus.frequencies > 0
        return cls(model, words, known, responses, corpus, table, prevalence)

    def on(self, data: Any, covariates: Any = None) -> Self:
        """Bind the same parameters to other documents, leaving unseen words out with a warning."""
        counts, y = unpack(data)
        read = in_vocabulary(self.counted_words(counts), self.words, self.known)
        corpus, table = _with_covariates(self.model, read, covariates), None
        if y is not None:
            self.model.require_responses()
            assert self.responses is not None
            corpus, frame = match_responses(corpus, y, self.responses.names)
            table = self.responses.read(frame)
        return self.with_documents(corpus, table)

    def with_documents(self, corpus: Corpus | CorpusTotals, table: pd.DataFrame | None) -> Self:
        """The same parameters, with documents and responses that have already been read."""
        other = replace(self, source=corpus, table=table)
        other.layout, other.parameters = self.layout, self.parameters
        return other

    def counted_words(self, documents: Any) -> Any:
        """Raw texts as a corpus, split as the training texts were; anything else as it is."""
        if isinstance(self.source, Corpus) and are_texts(documents):
            return self.source.read(documents)
        return documents

    def from_partition(self, frame: pd.DataFrame) -> Corpus:
        from ppl_models.execution.cluster import warn_client

        return in_vocabulary(corpus_of(frame), self.words, self.known, warn_client)

    def on_partition(self, frame: pd.DataFrame, **inputs: Any) -> Self:
        corpus, y = self.from_partition(frame), inputs.get("y")
        table = None if y is None else y.loc[corpus.documents]
        if (covariates := inputs.get("covariates")) is not None:
            corpus = replace(corpus, covariates=covariates.loc[corpus.documents])
        return self.with_documents(corpus, table)

    def without_data(self) -> Self:
        return replace(self, source=None, table=None)

    @property
    def has_rows(self) -> bool:
        return isinstance(self.source, Corpus)

    def worker_parts(self) -> list[tuple[np.ndarray, ...]]:
        counts = self.corpus.counts
        return [(counts.data, counts.indices, counts.indptr, *self.tables)]

    @property
    def identity(self) -> str:
        return signature(self.title, self.parameters, self.worker_parts())

    def subset(self, rows: np.ndarray) -> Self:
        table = None if self.table is None else self.table.iloc[rows]
        assert isinstance(self.source, Corpus)
        return self.with_documents(self.source[rows], table)

    def fixing(self, values: Values, names: Sequence[str]) -> Self:
        """The same problem with some parameters wholly fixed at ``values``."""
        other = replace(self)
        other.layout = self.layout
        other.parameters = self.parameters | {
            name: replace(p, fixed=values[name], movable=p.movable & False, index=p.index[:0])
            for name, p in self.parameters.items()
            if name in names
        }
        return other

    @property
    def corpus(self) -> Corpus | CorpusTotals:
        return self.training_data

    @cached_property
    def y(self) -> np.ndarray:
        """The responses, NaN where missing."""
        if self.table is not None:
            return self.table.to_numpy()
        return np.full(
            (len(self.corpus), len(self.responses.names) if self.responses else 0), np.nan
        )

    @cached_property
    def observed(self) -> np.ndarray:
        """Which responses count: those not missing, of documents that have words, and so a zbar."""
        return ~np.isnan(self.y) & (self.corpus.lengths > 0)[:, None]

    @cached_property
    def terms(self) -> Float[np.ndarray, "document term"]:
        """The standardised design matrix of prevalence; without covariates it has no columns."""
        if self.prevalence is None or self.corpus.covariates is None:
            return np.zeros((len(self.corpus), 0))
        return self.prevalence.design.matrix(self.corpus.covariates)

    @cached_property
    def tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What kernels read beside the counts: y with zeros where missing, observed, and terms."""
        return np.where(self.observed, self.y, 0), self.observed * 1.0, self.terms

    @property
    def groups(self) -> Groups:
        return self.responses.groups if self.responses else ()

    def typical_alpha(self, values: Values) -> Float[np.ndarray, " topic"]:
        """Alpha, or with covariates its mean over the training documents."""
        if self.prevalence is None:
            return values["alpha"]
        if not len(self.prevalence.typical):
            raise _no_covariates(self.model)
        return concentrations(values, self.parameters, self.prevalence.typical).mean(0)

    def concentrations(self, values: Values) -> Float[np.ndarray, "#document topic"]:
        """Each document's alpha, or one row for all documents that come without covariates."""
        if self.source is None or not self.terms.shape[1]:
            return self.typical_alpha(values)[None]
        return concentrations(values, self.parameters, self.terms)

    @cached_property
    def layout(self) -> Layout:
        return priors.layout_of(self.model, self.words, self.responses, self.prevalence)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return priors.parameters_of(self.model, self.layout, self.responses, self.prevalence)

    def n_determined(self, coverage: Values | None) -> int:
        # The words seen are known without the documents, which a fit on Dask does not hold.
        return super().n_determined({})

    def reached(self, coverage: Values) -> Values:
        """The entries that the data determines: the topics' words that some document has."""
        return {"topics": self.known}

    @cached_property
    def prepared(self) -> programs.TopicData:
        counts, n_topics, tokens = self.corpus.counts, self.model.n_topics, None
        if self.corpus.n_tokens * n_topics <= programs.MAX_ENUMERATED:
            tokens = programs.Tokens(*np.repeat(counts.tocoo().coords, counts.data, 1))
        tiler = Tiler(counts, n_topics, np.float64)
        tiles = tiler.tiles(None, (tiler.shape_for(tiler.split(1))[0], len(self.corpus)))
        return programs.TopicData(self.parameters, tiles, *self.tables, self.groups, tokens)

    @cached_property
    def labels(self) -> TopicOrder:
        def keys(values: Values) -> np.ndarray:
            if (order_by := self.model.order_by) is None:
                return -self.occupancy(values)[None]
            return by_entries(order_by, self.layout, ("topic",), values[parameter_of(order_by)])

        return TopicOrder.along(("topic",), self.layout, self.parameters, self.model.priors, keys)

    @property
    def default_starts(self) -> int:
        """A small corpus gets up to eight starts, and a large one gets one."""
        cost = self.model.n_topics * (self.corpus.nnz + len(self.words))
        return max(1, 2 * int(min(4, _START_BUDGET // cost)))

    def starts(self, rng: np.random.Generator, count: int | None) -> list[Values]:
        """Draw topics that are nearly the corpus's word frequencies, for the data to separate."""
        topics, values = self.parameters["topics"], dict[str, Any](_STARTING)
        if self.responses:
            values |= {"coef": self.responses.mean, "sigma": self.responses.normal_sd}
        if self.model.predictor and self.prevalence:
            log_alpha = np.full(self.model.n_topics, np.log(_STARTING["alpha"]))
            values[COEF] = self.model.predictor.constant(self.prevalence.design, log_alpha)
        values = {
            name: p.nearest(np.full(p.shape, values[name]))
            if name in values
            else p.constrain(np.zeros(p.size))
            for name, p in self.parameters.items()
            if name != "topics"
        }
        frequencies = self.corpus.frequencies + _STARTING["beta"] * self.model.n_topics
        return [
            values | {"topics": topics.normalise(frequencies * rng.uniform(0.6, 1.4, topics.shape))}
            for _ in range(self.default_starts if count is None else count)
        ]

    @staticmethod
    def gives_topics(init: object) -> bool:
        """Whether a user's ``init=`` includes topics, as a fit always does."""
        return init is not None and (not isinstance(init, Mapping) or "topics" in init)

    def complete_known(self, given: Mapping[str, Any]) -> Values:
        assumed = {
            name: self.parameters[name].nearest(np.full(self.layout.shape(name), value))
            for name, value in _ASSUMED.items()
            if name in self.parameters
        }
        return super().complete_known(assumed | dict(given))

    @property
    def total_weight(self) -> float:
        return self.corpus.n_tokens

    @cached_property
    def fingerprint(self) -> str:
        counts = self.corpus.counts
        return digest(counts.indptr, counts.indices, counts.data, self.y)

    def draw(
        self, values: Values, lengths: np.ndarray, rng: np.random.Generator
    ) -> SimulatedDocuments:
        """New documents of these lengths, one for each of this corpus's if it has covariates."""
        return draw_documents(values, self.concentrations(values), self.groups, lengths, rng)

    def ask(
        self,
        query: queries.Query,
        draws: Values,
        *,
        responses: bool = False,
        counts: scipy.sparse.csr_array | None = None,
    ) -> Iterator[np.ndarray]:
        """``query`` of the documents, or of other ``counts`` in their place, under each draw."""
        y = np.where(self.observed, self.y, np.nan) if responses and self.observed.any() else None
        counts = self.corpus.counts if counts is None else counts
        groups = () if y is None else self.groups
        return queries.ask(query, draws, counts, self.concentrations, y, groups)

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return np.array([s[:, 0].sum() for s in self.ask(queries.evidence, draws, responses=True)])

    def log_priors(self, draws: Values) -> Values:
        return over_draws(_log_priors, draws, {name: self.parameters[name] for name in draws})

    def occupancy(self, values: Values) -> np.ndarray:
        return next(self.ask(queries.topic_counts, one_draw(values))).sum(0)

    def entropy(self, values: Values) -> float:
        return float(next(self.ask(queries.evidence, one_draw(values), responses=True))[:, 1].sum())


def _no_covariates(model: TopicSpecification[Any]) -> DataError:
    return DataError(
        f"prevalence={model.prevalence!r} needs the documents' covariates: pass covariates=, a "
        "frame with a row per document."
    )


def _with_covariates(model: TopicSpecification[Any], corpus: Any, covariates: Any) -> Any:
    """The corpus with the covariates that the model reads, and no others."""
    if model.prevalence is None:
        if covariates is not None:
            raise DataError(
                "This model reads no covariates. Name them in a formula, as in "
                f"{type(model).__name__}({model.n_topics}, prevalence='party + s(year)')."
            )
        return corpus if corpus.covariates is None else replace(corpus, covariates=None)
    if not (names := parse(model.prevalence).columns):
        return replace(corpus, covariates=pd.DataFrame(index=corpus.documents))
    return with_covariates(corpus, covariates, names)


def _columns(name: str, table: Any) -> pd.Index:
    """The labels along a known parameter's second axis, or else its positions."""
    if np.ndim(table) != 2:
        raise DataError(f"Without data, give {name!r} as a table with a row per topic.")
    if containers.is_xarray(table, "DataArray") and "topic" in table.dims:
        table = table.transpose("topic", ...)
    labels = [None, None, *axis_labels(table)][-1]
    return (
        pd.RangeIndex(np.shape(table)[1])
        if labels is None
        else pd.Index(labels, tupleize_cols=False)
    )
