"""What users ask of a fitted topic model."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Float
from scipy.special import betaincinv

from ppl_models.core.errors import (
    DataError,
    require_count,
    require_known,
    require_probability,
    require_room,
)
from ppl_models.core.limits import MAX_TOKENS
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.mapping import each_draw, one_draw, pooled
from ppl_models.execution.parts import require_in_memory
from ppl_models.inference import laplace
from ppl_models.inference.engines import random_state
from ppl_models.inference.protocol import Report
from ppl_models.results import diagnostics, lazy
from ppl_models.results.findings import Diagnosis, Finding
from ppl_models.results.fit import Fit
from ppl_models.results.partitioned import Partitioned
from ppl_models.topics import gibbs
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.reading import are_documents, halves, in_vocabulary, unpack
from ppl_models.topics.corpus.responses import Labelled
from ppl_models.topics.kernel import queries
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.results import findings, shares, stability, summaries
from ppl_models.topics.smoothing import PrevalenceSmooths, slopes_at

if TYPE_CHECKING:
    import xarray as xr

DRAWS = 100
PARTS = ("mean", "lower", "upper")
# The draws behind intervals of shares; and of proportions, where each costs a pass over the words.
_SHARE_DRAWS, _PROPORTION_DRAWS = 1000, 20


def _no_proportions(fit: "TopicQueries", _: object, options: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(columns=fit._topics, dtype=float)
    return table if options["prob"] is None else pd.concat(dict.fromkeys(PARTS, table), axis=1)


def completion(
    bound: TopicProblem, values: Values, known: np.ndarray
) -> Float[np.ndarray, "2 document"]:
    """The log-probability of each document's odd tokens given its even ones, and their number."""
    shown, hidden = halves(bound.corpus.counts)
    if not hidden.nnz:
        return np.zeros((2, len(bound.corpus)))
    topics = values["topics"] * known
    draw = one_draw(values | {"topics": topics / topics.sum(1, keepdims=True)})
    weights = next(bound.ask(queries.topic_counts, draw, counts=shown)) + bound.concentrations(
        values
    )
    proportions = weights / weights.sum(1, keepdims=True)
    scores = next(queries.ask(queries.held_out, draw, hidden, bound.concentrations, proportions))
    return np.array([scores, hidden.sum(1, dtype=np.int64)])


class TopicQueries(Fit[TopicProblem]):
    """The methods of `TopicFit` other than its plots, which are built on them."""

    def __init__(
        self,
        problem: TopicProblem | Partitioned[TopicProblem],
        values: Values,
        draws: Values | None = None,
        report: Report | None = None,
    ) -> None:
        # Beta has no axes, and arithmetic would leave it a plain number.
        arrays = {name: np.asarray(value) for name, value in values.items()}
        super().__init__(problem, arrays, draws, report)

    @property
    def _topics(self) -> pd.Index:
        return pd.RangeIndex(self.model.n_topics, name="topic")

    @cached_property
    def n_parameters(self) -> float:
        """The number of free parameters. Smooths count for their effective degrees of freedom."""
        bound, values = self.bound, self.values
        if not (bound.has_rows and smoothnesses(bound.parameters)):
            return super().n_parameters
        counts = next(bound.ask(queries.rough_counts, one_draw(values)))
        _, information = slopes_at(values, bound.parameters, bound.terms, counts)
        smooths = PrevalenceSmooths(bound.parameters, jacobian=False)
        return self.problem.n_parameters + smooths.degrees_of_freedom(values, information)

    def _averaged(self, draws: int) -> Values:
        """Return the draws to average over: ``draws`` of NUTS's, or else the one estimate."""
        require_count("draws", draws)
        return self._sample(draws) if self.method == "nuts" else one_draw(self.values)

    def _documents(self, data: Any, covariates: Any) -> TopicProblem:
        if covariates is None:
            return self._on(data)
        return self.bound.on(self.bound.corpus if data is None else data, covariates)

    def _portable(self, options: dict[str, Any]) -> Self:
        fit = super()._portable(options)
        if options.get("prob") and self.draws is None and self._has_uncertainty:
            few = pooled(self.sampled, _PROPORTION_DRAWS)
            return replace(fit, draws=one_draw(few))
        return fit

    def _proportions(self, bound: TopicProblem, sample: Values) -> Iterator[np.ndarray]:
        answers = bound.ask(queries.topic_counts, sample)
        for counts, values in zip(answers, each_draw(sample), strict=True):
            weights = counts + bound.concentrations(values)
            yield weights / weights.sum(1, keepdims=True)

    def _proportion_variances(self, bound: TopicProblem) -> np.ndarray:
        """Of the Dirichlet given the counts, of the counts, and from the doubt about the topics."""
        counts, spread = next(bound.ask(queries.count_moments, one_draw(self.values))).swapaxes(
            0, 1
        )
        weights = counts + bound.concentrations(self.values)
        total = weights.sum(1, keepdims=True)
        variances = (weights * (1 - weights / total) + spread) / (total * (total + 1))
        sample = self._uncertain(_PROPORTION_DRAWS) or {}
        if "topics" in sample:
            variances += np.var(list(self._proportions(bound, sample)), 0, ddof=1)
        return variances

    @lazy.per_group(_no_proportions)
    def transform(
        self,
        data: Any = None,
        *,
        covariates: Any = None,
        prob: float | None = None,
        draws: int = DRAWS,
    ) -> pd.DataFrame:
        """Each document's expected topic proportions, given its words and never its responses.

        An empty document gets the prior's mean.

        Parameters
        ----------
        covariates : frame, optional
            Those of ``prevalence``. New documents without them get an average document's prior.
        prob : float, optional
            The probability of a central interval for each proportion. The columns then have
            ``"mean"``, ``"lower"`` and ``"upper"`` as their outer level.
        draws : int
            How many of a NUTS fit's draws to average over.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2, alpha=1).with_params(topics=[[0.5, 0.5, 0], [0, 0, 1]])
        >>> known.transform([[4, 3, 1], [0, 0, 0]]).to_numpy().round(2).tolist()
        [[0.8, 0.2], [0.5, 0.5]]
        """
        bound, sample = self._documents(data, covariates), self._averaged(draws)
        mean = sum(self._proportions(bound, sample), np.zeros(())) / len(sample["topics"])

        def table(values: np.ndarray) -> pd.DataFrame:
            return pd.DataFrame(values, bound.corpus.documents, self._topics)

        if prob is None:
            return table(mean)
        require_probability("prob", prob)
        # The limits are those of the Beta distribution with the same mean and variance.
        inside = mean.clip(1e-12, 1 - 1e-12)
        size = inside * (1 - inside) / self._proportion_variances(bound).clip(1e-24) - 1
        shapes = inside * size.clip(1e-3), (1 - inside) * size.clip(1e-3)
        lower, upper = (betaincinv(*shapes, (1 + side * prob) / 2) for side in (-1, 1))
        parts = mean, np.minimum(lower, mean), np.maximum(upper, mean)
        return pd.concat(map(table, parts), axis=1, keys=PARTS)

    def _share_table(
        self, quantity: Callable[[Values], np.ndarray], prob: float | None
    ) -> dict[str, np.ndarray]:
        """A function of the expected shares: its ``estimate``, and with ``prob`` its interval."""
        if prob is None:
            return {"estimate": quantity(self._sample(_SHARE_DRAWS)).mean(0)}
        return self._with_interval(quantity, prob, _SHARE_DRAWS)

    def prevalence(
        self, newdata: Any = None, prob: float | None = None
    ) -> "xr.DataArray | xr.Dataset":
        """The expected topic shares ``(row, topic)`` of a document with each row's covariates.

        Parameters
        ----------
        newdata : frame or dict, optional
            By default, the training documents' covariates.
        prob : float, optional
            The probability of an equal-tailed interval. The result is then a Dataset of
            ``estimate``, ``lower`` and ``upper``. Known parameters have only the first.

        Examples
        --------
        >>> import numpy as np, ppl_models as ppl
        >>> model, coef = ppl.LDA(2, prevalence="x"), [[0, np.log(3)], [0, 0]]
        >>> known = model.with_params(topics=[[1, 0], [0, 1]], prevalence_coef=coef)
        >>> known.prevalence({"x": [0, 1]}).round(2).values.tolist()
        [[0.5, 0.5], [0.75, 0.25]]
        """
        import xarray as xr

        bound = self.bound
        if newdata is None:
            newdata = shares.training_covariates(bound) if bound.prevalence else {}
        rows = shares.rows_of(bound, newdata)
        terms = shares.terms_at(bound, rows)
        blocks = np.array_split(terms, -(-len(terms) * self.model.n_topics // 10_000) or 1)
        tables = [
            self._share_table(functools.partial(shares.expected_shares, bound, terms=own), prob)
            for own in blocks
            if len(own)
        ]
        dims = "row", "topic"
        result = xr.Dataset(
            {name: (dims, np.vstack([own[name] for own in tables])) for name in tables[0]},
            {"row": rows.index.to_flat_index().rename("row"), "topic": self._topics},
        )
        return result["estimate"].rename("prevalence") if prob is None else result

    def prevalence_effects(
        self, covariate: str | None = None, values: Any = None, *, prob: float = 0.89
    ) -> pd.DataFrame:
        """How much each topic's expected share changes with a covariate, with intervals.

        The change is averaged over the training documents, which keep their other covariates.

        Parameters
        ----------
        covariate : str, optional
            By default, each in turn.
        values : list, optional
            A baseline, then the values to compare with it. By default these are a factor's levels,
            or the lower and upper quartiles of a number.

        Returns
        -------
        DataFrame
            A row for each ``covariate``, ``value`` and ``topic``, with the ``baseline``, and the
            difference's ``estimate``, ``lower`` and ``upper``.
        """
        if covariate is None:
            if values is not None:
                raise DataError("values belong to one covariate. Name it first.")
            if not (names := shares.covariate_names(self.bound)):
                raise shares.no_formula()
            return pd.concat([self.prevalence_effects(name, prob=prob) for name in names])
        usual = shares.contrasts(self.bound, covariate)
        values = usual if values is None else list(values) if np.ndim(values) else [values]
        if len(values) < 2:
            raise DataError(f"An effect of {covariate!r} needs a baseline and another value.")

        def differences(draws: Values) -> np.ndarray:
            found = shares.averaged_shares(self.bound, draws, covariate, values)
            return (found[:, 1:] - found[:, :1]).reshape(len(found), -1)

        rows = [(covariate, value, values[0], k) for value in values[1:] for k in self._topics]
        table = pd.DataFrame(rows, columns=["covariate", "value", "baseline", "topic"])
        return table.assign(**self._share_table(differences, prob))

    def stability(self, n_starts: int = stability.REFITS, *, seed: int | None = 0) -> pd.DataFrame:
        """How well each topic recurs in ``n_starts`` default fits by EM from other starts.

        Returns
        -------
        DataFrame
            A row per topic. ``distance`` is the largest Hellinger distance, from 0 to 1, to its
            match in a refit, and ``recurrence`` the share of refits in which that is under 0.2.
            ``coef_shift`` is the furthest that one of its coefficients moves, in posterior sds. A
            topic is ``stable`` if it always recurs and none moves by 2.
        """
        require_count("n_starts", n_starts)
        if self._run and not self.bound.has_rows:
            raise DataError("Refits need the training counts in memory. Fit a sample that fits.")
        seeds = random_state(seed).integers(2**20, 2**31, n_starts).tolist()
        return stability.compare_refits(self.bound, self.values, seeds, lambda: self.sampled)

    def perplexity(self, data: Any = None, *, covariates: Any = None) -> float:
        """Perplexity at `params` by document completion; lower is better.

        With a document's tokens listed in the vocabulary's order, the first, third, ... give its
        proportions, and the second, fourth, ... are scored. Give it documents that were held out.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(1).with_params(topics=[[0.25, 0.25, 0.25, 0.25]])
        >>> round(known.perplexity([[3, 1, 0, 2]]), 6)
        4.0
        """
        total, n_tokens = self._completed(data, covariates)
        if not n_tokens:
            raise DataError("Perplexity needs a document with at least two known tokens.")
        return float(np.exp(-total / n_tokens))

    @lazy.summed
    def _completed(self, data: Any = None, covariates: Any = None) -> tuple[float, int]:
        """The log-probability of the hidden tokens, and their number."""
        scores, counts = completion(
            self._documents(data, covariates), self.values, self.bound.known
        )
        return float(scores.sum()), int(counts.sum())

    def score(self, data: Any = None, y: Any = None, *, covariates: Any = None) -> float:
        """The total log-likelihood at `params`, with each document's proportions integrated out.

        The integral is approximated from below. New responses count only if they are given.
        """
        if y is not None:
            require_in_memory(data)
            counts, y = unpack(self.bound.corpus if data is None else data, y)
            data = self._on(counts).corpus, y
        return self._scored(data, covariates)

    @lazy.summed
    def _scored(self, data: Any = None, covariates: Any = None) -> float:
        return float(self._documents(data, covariates).log_likelihoods(one_draw(self.values))[0])

    def _top(self, n: int, method: str, weight: float | None) -> np.ndarray:
        require_count("n", n)
        require_known("method", method, summaries.RANKINGS)
        weight = summaries.RANKINGS[method] if weight is None else weight
        if not 0 <= weight <= 1:
            raise DataError(f"weight must lie between 0 and 1, not {weight!r}.")
        bound, topics = self.bound, self.values["topics"]
        known = np.flatnonzero(bound.known)
        is_blind = bound.prevalence and bound.source is None
        expected = (np.ones(len(topics)) if is_blind else bound.typical_alpha(self.values)) @ topics
        seen = expected if bound.source is None else bound.corpus.frequencies
        marginal = np.where(seen > 0, seen / seen.sum(), expected / expected.sum())
        scores = summaries.word_scores(topics[:, known], marginal[known], method, weight)
        return known[summaries.largest(scores, n)]

    def _ranked(self, labels: pd.Index, top: np.ndarray) -> pd.DataFrame:
        ranks = pd.RangeIndex(1, top.shape[1] + 1, name="rank")
        return pd.DataFrame(labels.to_numpy()[top], self._topics, ranks)

    def top_words(
        self, n: int = 10, method: str = "probability", *, weight: float | None = None
    ) -> pd.DataFrame:
        """The best ``n`` words of each topic: a row per topic, and a column per rank from 1.

        Parameters
        ----------
        method : {"probability", "relevance", "frex"}
            Relevance is ``log p(w | k) - (1 - weight) log p(w)``. FREX is the weighted harmonic
            mean of a word's rank by probability and its rank by exclusivity to the topic.
        weight : float, optional
            The weight of probability: 0.6 for relevance and 0.5 for FREX.

        Examples
        --------
        >>> import pandas as pd, ppl_models as ppl
        >>> topics = pd.DataFrame([[0.5, 0.4, 0.1], [0.5, 0.1, 0.4]], columns=["the", "cat", "tax"])
        >>> ppl.LDA(2).with_params(topics=topics).top_words(1, "relevance", weight=0.3)[1].tolist()
        ['cat', 'tax']
        """
        return self._ranked(self.bound.words, self._top(n, method, weight))

    def top_documents(self, n: int = 5, data: Any = None) -> pd.DataFrame:
        """The labels of the ``n`` documents with most of each topic, laid out as `top_words` is.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]])
        >>> known.top_documents(1, ppl.Corpus([[0, 5], [4, 1]], documents=["a", "b"]))[1].tolist()
        ['b', 'a']
        """
        require_count("n", n)
        proportions = self.transform(self._in_memory(data))
        return self._ranked(proportions.index, summaries.largest(proportions.to_numpy().T, n))

    def coherence(self, data: Any = None, n: int = 10) -> pd.Series:
        """Each topic's NPMI, from -1 to 1, by how its top ``n`` words share ``data``'s documents.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2).with_params(topics=[[0.5, 0.4, 0.1], [0.1, 0.4, 0.5]])
        >>> known.coherence([[1, 2, 0], [0, 0, 1]], n=2).tolist()
        [1.0, -1.0]
        """
        require_count("n", n, 2)
        bound, top = self.bound, self._top(n, "probability", None)
        if top.shape[1] < 2:
            raise DataError("Coherence needs a vocabulary of at least two words.")
        corpus = bound.corpus if data is None else bound.counted_words(unpack(data)[0])
        counts = in_vocabulary(corpus, bound.words, bound.known, lambda _: None).counts
        return pd.Series(summaries.npmi(counts, top), self._topics, name="npmi")

    def to_ldavis(self, data: Any = None) -> dict[str, Any]:
        """The arguments of ``pyLDAvis.prepare``, set so that it keeps these topics' order.

        Its viewer counts from 1 and takes 0 for "no topic", so topic ``k`` is shown as ``k + 1``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]])
        >>> known.to_ldavis([[0, 5], [4, 1]])["doc_lengths"].tolist()
        [5, 5]
        """
        corpus, known = self._on(data).corpus, self.bound.known
        topics = self.values["topics"][:, known]
        return {
            "topic_term_dists": topics / topics.sum(1, keepdims=True),
            "doc_topic_dists": self.transform(corpus).to_numpy(),
            "doc_lengths": corpus.lengths.copy(),
            "vocab": [str(word) for word in corpus.words[known]],
            "term_frequency": corpus.frequencies[known],
            "sort_topics": False,
            "start_index": 1,
        }

    def simulate(self, lengths: Any = None, *, covariates: Any = None, seed: int | None = 0) -> Any:
        """A new `Corpus` drawn at `params`; for a supervised fit, the pair ``(corpus, y)``.

        ``lengths`` gives each document's number of tokens, or is a corpus whose lengths and labels
        are copied. By default that is the training corpus, whose missing responses stay missing.
        The new corpus holds any ``covariates``, which are by default those of the one copied.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]]).simulate([3, 5])
        Corpus(2 documents, 2 words, 8 tokens)
        """
        bound, documents, missing = self.bound, None, np.zeros((), bool)
        counts = unpack(lengths)[0]
        if counts is None or are_documents(counts) or np.ndim(counts) == 2:
            template = self._documents(lengths, covariates)
            covariates = template.corpus.covariates
            lengths, documents = template.corpus.lengths, template.corpus.documents
            missing = np.isnan(template.y) & (template.table is not None)
        lengths = np.asarray(lengths)
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
            raise DataError("lengths must list a whole number of tokens for each document.")
        require_room(
            "The number of tokens", lengths.sum(dtype=float), MAX_TOKENS, "Simulate in parts."
        )
        empty = Corpus(
            scipy.sparse.csr_array((len(lengths), len(bound.words))), bound.words, documents
        )
        setting = bound.on(empty, covariates)
        drawn = setting.draw(self.values, lengths, random_state(seed))
        corpus = replace(empty, counts=drawn.counts, covariates=setting.corpus.covariates)
        if not bound.responses:
            return corpus
        y = np.where(missing, np.nan, drawn.y)
        return Labelled(corpus, bound.responses.write(y, corpus.documents))

    @property
    def _has_uncertainty(self) -> bool:
        return self.report is not None and (self.draws is not None or self.bound.has_rows)

    @cached_property
    def _approximation(self) -> laplace.Approximation:
        """A point fit's draws come from a short run of a Gibbs sampler."""
        draws = self.draws or gibbs.draws_about(
            self.bound, self.values, random_state(self._run.options["seed"] or 0), False
        )
        # A file gives topics that were too large to draw back as one array repeated.
        repeated = "topics" in draws and self.bound.parameters["topics"].size
        if repeated and self.method == "svi" and not draws["topics"].strides[1]:
            draws = {name: value for name, value in draws.items() if name != "topics"}
        return laplace.Approximation(draws)

    @cached_property
    def _run_findings(self) -> list[Finding]:
        if not self.report:
            return []
        found = list(diagnostics.of_run(self.problem, self.values, self.draws, self.report))
        if self.method == "nuts" and self.draws:
            found = [*findings.of_chains(self.bound, self.draws, self.report), *found]
            if {"r_hat", "ess"} & {finding.code for finding in found}:
                found += findings.of_other_parameters(self.draws)
        return found

    def diagnose(self) -> Diagnosis:
        """What may be wrong with the fit, each finding in one sentence with a remedy."""
        notes = list[Finding]()
        if self.report:
            notes += findings.of_estimate(self.bound, self.problem, self.values, self.report)
            # Chains are compared with each other instead.
            if self.bound.has_rows and self.method != "nuts" and self.converged:
                notes += stability.findings(self.bound, self.stability())
        return Diagnosis(sorted([*self._run_findings, *notes], key=lambda f: not f.serious))
