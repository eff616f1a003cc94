"""The topic models that users construct and fit."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.results.partitioned import bound_of
from ppl_models.tables.keys import Key, Share
from ppl_models.topics import programs
from ppl_models.topics.corpus.keys import shares_of_documents
from ppl_models.topics.corpus.reading import as_corpus, unpack
from ppl_models.topics.fit import SupervisedFit, TopicFit
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.results.selection import by_perplexity
from ppl_models.topics.specification import SupervisedSpecification, TopicSpecification


class TopicModel[Result: TopicFit](TopicSpecification[Result]):
    """How `LDA` and `SupervisedLDA` meet their data."""

    program = staticmethod(programs.program)
    enumerated_program = staticmethod(programs.enumerated_program)
    inputs = ("y", "covariates")
    dask_methods = ("em",)
    has_keys_on_dask = False
    criteria = ("perplexity",)

    def bind(
        self,
        data: Any,
        known: Mapping[str, Any] | None = None,
        y: Any = None,
        covariates: Any = None,
    ) -> TopicProblem:
        counts, y = unpack(data, y)
        corpus = None if counts is None else as_corpus(counts)
        return TopicProblem.learn(self, corpus, y, known or {}, covariates)

    def _joined(self, data: Any, y: Any, covariates: Any) -> Any:
        """The data as one argument, whose corpus holds the covariates."""
        counts, y = unpack(data, y)
        if counts is None:
            return None
        corpus = as_corpus(counts)
        return corpus if covariates is None else self.bind(corpus, None, y, covariates).corpus, y

    def prepare(self, data: Any, y: Any = None, covariates: Any = None) -> programs.TopicData:
        """The one argument of `program` and `enumerated_program`."""
        return self.bind(data, None, y, covariates).prepared

    def prior_predictive(
        self, data: Any, y: Any = None, covariates: Any = None, **options: Any
    ) -> Any:
        """A DataTree of prior draws, data simulated from each, and the observed data."""
        return super().prior_predictive(self._joined(data, y, covariates), **options)

    def with_params(self, data: Any = None, /, **values: Any) -> Result:
        """A fit with known parameters, for scoring, prediction and simulation.

        ``data``, with its ``y=`` and ``covariates=``, is needed only where the model must learn
        from it the levels of responses or factors. It then also serves as the training data.
        """
        inputs = values.pop("y", None), values.pop("covariates", None)
        if data is None and inputs[1] is not None:
            raise DataError(
                "covariates describe documents. Pass those too: with_params(corpus, ...)."
            )
        return super().with_params(self._joined(data, *inputs), **values)

    @classmethod
    def ranked(cls, fits: Mapping[Hashable, Any], options: Mapping[str, Any]) -> pd.DataFrame:
        return by_perplexity(fits, options)

    def split(self, data: Any, by: Any, **inputs: Any) -> tuple[Key, dict[Hashable, Share]]:
        counts, y = unpack(data, inputs.get("y"))
        by, shares = shares_of_documents(as_corpus(counts), by, y, inputs.get("covariates"))
        # Without a formula, covariates serve only to hold the keys.
        for share in shares.values() if self.prevalence is None else ():
            share.inputs.pop("covariates", None)
        return by, shares

    @property
    def _on_dask(self) -> Any:
        from ppl_models.topics import partitioned

        return partitioned

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        if self.supervised and bound_of(problem).table is None:
            raise DataError("A supervised model needs responses: fit(counts, y=...).")
        if not problem.n_observations:
            raise DataError("Every document is empty, so there is nothing to fit.")
        return problem


@storable("lda")
@dataclass(frozen=True, eq=False, repr=False)
class LDA(TopicModel[TopicFit]):
    """Latent Dirichlet allocation.

    Parameters
    ----------
    n_topics : int
    alpha : float or one per topic, optional
        The concentration of each document's proportions. By default one is learnt per topic.
    beta : float, optional
        The concentration of each topic's words. By default it is learnt.
    prevalence : str, optional
        A formula such as ``"party + s(year)"`` for the log of each document's alpha, in columns of
        ``fit(..., covariates=frame)``. Its coefficients are ``prevalence_coef``.
    order_by : optional
        A parameter such as ``"alpha"``, or one entry such as ``("topics", "tax")``, that puts the
        topics in ascending order. By default the largest topic is first.
    priors : "weak", "flat" or dict
        A dict maps parameters to NumPyro distributions. A Dirichlet for ``"topics"`` replaces beta,
        and can seed topics with words.
    fixed : dict
        Maps parameters to values that are held fixed, with NaN for the free entries.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> texts = ["cats purr cats nap", "cats nap purr", "stocks fell stocks rose", "stocks rose"]
    >>> fit = ppl.LDA(2).fit(ppl.Corpus.from_texts(texts * 5 + ["cats"]))
    >>> fit.top_words(1)[1].tolist()
    ['cats', 'stocks']
    """

    fit_class = TopicFit


@storable("supervised_lda")
@dataclass(frozen=True, eq=False, repr=False)
class SupervisedLDA(SupervisedSpecification[SupervisedFit], TopicModel[SupervisedFit]):
    """LDA with responses, each a generalised linear model in a document's topics.

    Fit it with ``fit(counts, y=...)``, where ``y`` has a row per document, a column per response,
    and NaN where one is missing. The responses' coefficients share a learnt covariance, so that
    related responses inform each other.

    Parameters
    ----------
    n_topics, alpha, beta, prevalence, order_by, priors, fixed
        As for `LDA`. A Normal prior for ``"coef"``, in the responses' units, ends the sharing.
    family : str, list or dict, optional
        ``"normal"``, ``"bernoulli"``, ``"categorical"``, ``"ordered_logistic"`` or ``"poisson"``:
        for all responses, for each, or for some by name. By default a response with two values is
        Bernoulli, an ordered Categorical is ordered, labels are categorical, and numbers normal.
    mu : float or one per topic, optional
        The prior mean of each response's coefficients; by default 0.
    upsilon, Omega : optional
        The inverse-Wishart's degrees of freedom (``n_topics + 2``) and scale matrix. A number
        multiplies the identity; the default is ``n_topics / 2 + 1``.
    standardize : bool
        Whether ``mu`` and ``Omega`` describe standardised responses. Results are always in the
        responses' own units.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> (corpus, y), truth, _ = ppl.datasets.simulate_corpus(n_responses=2)
    >>> fit = ppl.SupervisedLDA(3).fit(corpus, y=y)
    >>> fit.params["sigma"].values.round(1)
    array([0.3, 0.3])
    """

    fit_class = SupervisedFit
