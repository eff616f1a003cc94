"""A topic model bound to a corpus: its parameters, its arrays, and its engines."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Elementwise, Layout, Simplex, Values
from ppl_models.core.parameters.priors import ShiftedGamma
from ppl_models.core.parameters.specification import axis_labels
from ppl_models.execution.checkpoints import signature
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.results.bound import BoundModel, digest
from ppl_models.topics import em, joint, programs, queries, stochastic
from ppl_models.topics.checks import DocumentChecks
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.data import Responses, as_corpus, in_vocabulary, read_responses, unpack
from ppl_models.topics.outline import corpus_of
from ppl_models.topics.parameters import Pooled, Smoothed, TopicOrder
from ppl_models.topics.texts import are_texts
from ppl_models.topics.tiles import Tiler

if TYPE_CHECKING:
    from ppl_models.topics.model import TopicModel

MAX_TOPIC_ENTRIES = 100_000_000
# Where alpha and beta start, and what they are when known parameters leave them out.
_STARTING = {"alpha": 0.5, "beta": 0.1}
_ASSUMED = {"alpha": 0.1, "beta": 0.01}
_ROUNDING = 0.1
_POSITIVE = (0.0, np.inf)


def _log_priors(values: Values, parameters: Mapping[str, Any]) -> Values:
    priors = (
        programs.conditional_priors(parameters, values) if "topics" in parameters else parameters
    )
    return {name: p.log_prior(values[name]) + 0.0 for name, p in priors.items() if p.size}


@storable("bound_topics")
@dataclass(eq=False)
class BoundTopics(BoundModel):
    """``source`` is the corpus, ``table`` its responses, and ``known`` marks the words seen."""

    model: "TopicModel"
    words: pd.Index
    known: np.ndarray
    responses: Responses | None
    source: Corpus | None
    table: pd.DataFrame | None

    label_noun = "topic"
    program = staticmethod(programs.program)
    draw_prior = staticmethod(programs.draw_prior)
    engines = {  # noqa: RUF012
        "em": em.fit_em,
        "map": joint.fit_map,
        "svi": stochastic.fit_svi,
        "nuts": joint.fit_nuts,
    }

    @classmethod
    def learn(cls, model: "TopicModel", data: Any, given: Mapping[str, Any]) -> "BoundTopics":
        """``given`` parameter values name the words and responses where there is no data."""
        (counts, y), tables = unpack(data), {**model.fixed, **given}
        corpus, table, responses = None if counts is None else as_corpus(counts), None, None
        if isinstance(corpus, Corpus) and "topics" not in tables:
            corpus = corpus.with_equal_words_merged()
        if y is not None and corpus is not None:
            model.require_responses()
            corpus, table = read_responses(corpus, y)
            responses = Responses.learn(table[corpus.lengths > 0])
        elif "coef" in tables:
            names = _columns("coef", tables["coef"])
            responses = Responses(tuple(names), *np.outer([0.0, 1.0, 0.0], np.ones(len(names))))
        words = _columns("topics", tables.get("topics")) if corpus is None else corpus.words
        if model.n_topics * len(words) > MAX_TOPIC_ENTRIES:
            raise DataError(
                f"{model.n_topics:,} topics x {len(words):,} words is more than the limit of "
                f"{MAX_TOPIC_ENTRIES:,}. Use fewer topics, or drop rare words."
            )
        declared = corpus is None or "topics" in tables
        known = np.ones(len(words), bool) if declared else corpus.frequencies > 0  # type: ignore[union-attr]
        return cls(model, words, known, responses, corpus, table)

    def on(self, data: Any) -> "BoundTopics":
        """Unseen words are left out, with a warning."""
        counts, y = unpack(data)
        corpus, table = in_vocabulary(self.counted_words(counts), self.words, self.known), None
        if y is not None:
            self.model.require_responses()
            names = self.responses.names if self.responses else None
            corpus, table = read_responses(corpus, y, names)
        return self._sharing_parameters(replace(self, source=corpus, table=table))

    def counted_words(self, documents: Any) -> Any:
        """Raw texts as a corpus, split as the training texts were; anything else as it is."""
        return self.source.read(documents) if self.has_rows and are_texts(documents) else documents  # type: ignore[union-attr]

    def from_partition(self, frame: pd.DataFrame) -> Corpus:
        from ppl_models.execution.cluster import warn_client

        return in_vocabulary(corpus_of(frame), self.words, self.known, warn_client)

    def on_partition(self, frame: pd.DataFrame, **inputs: Any) -> "BoundTopics":
        corpus, y = self.from_partition(frame), inputs.get("y")
        table = None if y is None else y.loc[corpus.documents]
        return self._sharing_parameters(replace(self, source=corpus, table=table))

    def without_data(self) -> "BoundTopics":
        return replace(self, source=None, table=None)

    @property
    def has_rows(self) -> bool:
        return isinstance(self.source, Corpus)

    def worker_parts(self) -> list[Any]:
        counts = self.corpus.counts
        return [(counts.data, counts.indices, counts.indptr, self.y, self.observed)]

    @property
    def identity(self) -> str:
        return signature(self.title, self.parameters, self.worker_parts())

    def subset(self, rows: np.ndarray) -> "BoundTopics":
        table = None if self.table is None else self.table.iloc[rows]
        return self._sharing_parameters(replace(self, source=self.corpus[rows], table=table))

    def holding(self, values: Values, names: Sequence[str]) -> "BoundTopics":
        """The same problem with some positive parameters fixed at ``values``."""
        parameters = {
            name: Elementwise.build(name, "flat", values[name], None, domain=_POSITIVE)
            if name in names
            else p
            for name, p in self.parameters.items()
        }
        return replace(self).knowing(layout=self.layout, parameters=parameters)

    @property
    def corpus(self) -> Corpus:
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
        """Without words a document has no zbar, so its responses say nothing of the parameters."""
        return ~np.isnan(self.y) & (self.corpus.lengths > 0)[:, None]

    @cached_property
    def layout(self) -> Layout:
        shapes = {"topics": ("topic", "word"), "alpha": ("topic",), "beta": ()}
        shapes |= {"coef": ("topic", "response"), "sigma": ("response",)}
        coords: dict[str, tuple[Hashable, ...]] = {
            "topic": tuple(range(self.model.n_topics)),
            "word": tuple(self.words.tolist()),
        }
        if self.responses:
            coords["response"] = self.responses.names
        elif self.model.supervised:
            raise DataError("A supervised model needs responses: pass y=, or known coef and sigma.")
        return Layout({name: shapes[name] for name in self.model.parameter_names}, coords)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        choices = Choices(self.model.priors, self.model.held, self.layout)
        prior, fixed = choices.prior("topics"), choices.held("topics")
        smoothed = "beta" in self.layout.dims
        parameters: dict[str, Any] = {
            "topics": Smoothed.of("topics", fixed)
            if smoothed
            else Simplex.build("topics", prior, fixed)
        }

        def build(name: str, weak: Any, **options: Any) -> Elementwise:
            return Elementwise.build(name, choices.prior(name), choices.held(name), weak, **options)

        for name in ("alpha", "beta")[: 1 + smoothed]:
            weak = dist.Exponential(1.0, validate_args=False)
            parameters[name] = build(name, weak, domain=_POSITIVE)
        if self.responses:
            mean, sd = self.responses.mean, self.responses.sd
            origin, unit = (mean, sd) if self.model.standardize else (0.0, 1.0)  # type: ignore[attr-defined]
            coef = build("coef", None, center=origin, spread=unit)
            pooled = choices.prior("coef") == "weak"
            parameters["coef"] = Pooled.of(coef, *self.model.pooling) if pooled else coef  # type: ignore[attr-defined]
            # Topics can match a few repeated values exactly, a spike of the likelihood.
            floor = np.maximum(1e-3 * sd, _ROUNDING * self.responses.step)
            parameters["sigma"] = build(
                "sigma", ShiftedGamma(floor, sd), spread=sd, domain=_POSITIVE, floor=floor
            )
        return parameters

    def n_determined(self, coverage: Values | None) -> int:
        # The words seen are known without the documents, which a fit on Dask does not hold.
        return super().n_determined({})

    def reached(self, coverage: Values) -> Values:
        """A word of the vocabulary that no document has is no parameter of the topics."""
        return {"topics": self.known}

    @cached_property
    def prepared(self) -> programs.Prepared:
        counts, n_topics, tokens = self.corpus.counts, self.model.n_topics, None
        if self.corpus.n_tokens * n_topics <= programs.MAX_ENUMERATED:
            tokens = np.repeat(counts.tocoo().coords, counts.data, 1)
        tiler = Tiler(counts, n_topics, np.float64)
        tiles = tiler.tiles(None, (tiler.shape_for(tiler.split(1))[0], counts.shape[0]))
        y = np.where(self.observed, self.y, 0)
        return programs.Prepared(self.parameters, tiles, y, self.observed * 1.0, tokens)

    @cached_property
    def labels(self) -> TopicOrder:
        plain = self._permutations(("topic",), lambda values: self.occupancy(values)[None])
        return TopicOrder(**vars(plain))

    def starts(self, rng: np.random.Generator, count: int | None) -> list[Values]:
        """Topics that are nearly the corpus's word frequencies, so that the data parts them."""
        topics, values = self.parameters["topics"], dict[str, Any](_STARTING)
        if self.responses:
            values |= {"coef": self.responses.mean, "sigma": self.responses.sd}
        values = {
            name: p.nearest(np.full(p.shape, values[name]))
            for name, p in self.parameters.items()
            if name != "topics"
        }
        frequencies = self.corpus.frequencies + _STARTING["beta"] * self.model.n_topics
        return [
            values | {"topics": topics.normalise(frequencies * rng.uniform(0.6, 1.4, topics.shape))}
            for _ in range(1 if count is None else count)
        ]

    @staticmethod
    def names_topics(init: Any) -> bool:
        return "topics" in getattr(init, "params", init)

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

    def ask(
        self, query: Callable[..., Any], draws: Values, *, responses: bool = False
    ) -> Iterator[np.ndarray]:
        y = np.where(self.observed, self.y, np.nan) if responses and self.observed.any() else None
        return queries.ask(query, draws, self.corpus.counts, y)

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return np.array([s[:, 0].sum() for s in self.ask(queries.evidence, draws, responses=True)])

    def log_priors(self, draws: Values) -> Values:
        return over_draws(_log_priors, draws, {name: self.parameters[name] for name in draws})

    def checks(self, unit: str | None = None) -> DocumentChecks:
        return self._choose_unit(unit or "document", {"document": DocumentChecks})

    def occupancy(self, values: Values) -> np.ndarray:
        return next(self.ask(queries.topic_counts, one_draw(values))).sum(0)

    def entropy(self, values: Values) -> float:
        return float(next(self.ask(queries.evidence, one_draw(values), responses=True))[:, 1].sum())


def _columns(name: str, table: Any) -> pd.Index:
    """The labels along a known parameter's second axis, or else its positions."""
    if np.ndim(table) != 2:
        raise DataError(f"Without data, give {name!r} as a table with a row per topic.")
    table = table.transpose("topic", ...) if "topic" in getattr(table, "dims", ()) else table
    labels = [None, None, *axis_labels(table)][-1]
    return (
        pd.RangeIndex(np.shape(table)[1])
        if labels is None
        else pd.Index(labels, tupleize_cols=False)
    )
