"""What users ask of a fitted supervised topic model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from ppl_models.core.errors import DataError, require_probability
from ppl_models.core.parameters import Values
from ppl_models.results import lazy
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.corpus.responses import Responses
from ppl_models.topics.kernel import queries
from ppl_models.topics.parameters import PooledCoefficients
from ppl_models.topics.results.queries import DRAWS, TopicQueries

_PARTS = ("mean", "lower", "upper")


def _quantile(
    level: float, means: Float[np.ndarray, "draw *entry"], sds: Float[np.ndarray, "draw *entry"]
) -> np.ndarray:
    """Find a quantile of an even mixture of normals, by bisection between its components' own."""
    own = means + ndtri(level) * sds
    low, high = own.min(0), own.max(0)
    for _ in range(24 if len(means) > 1 else 0):
        middle = (low + high) / 2
        short = ndtr((middle - means) / sds).mean(0) < level
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return (low + high) / 2


def _no_predictions(fit: "ResponseQueries", _: object, options: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(columns=fit._response_names, dtype=float)
    return table if options["interval"] is None else pd.concat(dict.fromkeys(_PARTS, table), axis=1)


class ResponseQueries(TopicQueries):
    """The methods that `SupervisedFit` adds, other than its plots."""

    @property
    def _responses(self) -> Responses:
        assert self.bound.responses is not None
        return self.bound.responses

    @property
    def _response_names(self) -> pd.Index:
        return pd.Index(self._responses.names, name="response", tupleize_cols=False)

    def _zbar(self, bound: BoundTopics, sample: Values) -> Iterator[np.ndarray]:
        lengths = bound.corpus.lengths[:, None]
        answers = bound.ask(queries.topic_counts, sample)
        for counts, alpha in zip(answers, sample["alpha"], strict=True):
            yield np.where(lengths > 0, counts / np.maximum(lengths, 1), alpha / alpha.sum())

    def _portable(self, options: dict[str, Any]) -> Self:
        fit = super()._portable(options)
        if options.get("interval") and self.draws is None and self._has_uncertainty:
            return replace(fit, draws={"coef": self.sampled["coef"]})
        return fit

    @lazy.per_group(_no_predictions)
    def predict(
        self, data: Any = None, interval: float | None = None, *, draws: int = DRAWS
    ) -> pd.DataFrame:
        """Each document's expected responses, from its words alone: a column per response.

        Parameters
        ----------
        interval : float, optional
            The probability of a central interval for the response itself. The columns then have
            ``"mean"``, ``"lower"`` and ``"upper"`` as their outer level. It covers the noise and
            the uncertainty in the document's topics and the coefficients; from NUTS, also that in
            the topics themselves.
        draws : int
            How many of a NUTS fit's draws to average over.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.SupervisedLDA(2)
        >>> known = model.with_params(topics=[[1, 0], [0, 1]], coef=[[0], [8]], sigma=1)
        >>> known.predict([[3, 1]], interval=0.95).round(2).to_numpy().tolist()
        [[2.0, 0.04, 3.96]]
        """
        bound, sample = self._on(data), self._averaged(draws)

        def table(values: ArrayLike) -> pd.DataFrame:
            return pd.DataFrame(values, bound.corpus.documents, self._response_names)

        if interval is None:
            means = map(np.matmul, self._zbar(bound, sample), sample["coef"])
            return table(sum(means) / len(sample["coef"]))
        require_probability("interval", interval)
        answers = np.stack(list(bound.ask(queries.prediction, sample)))
        centres, variances = answers[:, :, 0], answers[:, :, 1] + sample["sigma"][:, None] ** 2
        if self._has_uncertainty and self.method != "nuts":
            coef, zbar = self.sampled["coef"], next(self._zbar(bound, sample))
            for j, columns in enumerate(coef.reshape(-1, *coef.shape[2:]).T):
                variances[0, :, j] += (zbar @ np.atleast_2d(np.cov(columns)) * zbar).sum(1)
        lower, upper = (
            _quantile(0.5 + side * interval / 2, centres, np.sqrt(variances)) for side in (-1, 1)
        )
        return pd.concat(map(table, (centres.mean(0), lower, upper)), axis=1, keys=_PARTS)

    def coef_covariance(self) -> pd.DataFrame:
        """The posterior mean of Sigma, the covariance that the responses' coefficients share.

        It is in the units of ``Omega``: by default, those of standardised responses.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.SupervisedLDA(2)
        >>> known = model.with_params(topics=[[1, 0], [0, 1]], coef=[[1], [1]], sigma=1)
        >>> known.coef_covariance().to_numpy().tolist()
        [[1.5, 0.5], [0.5, 1.5]]
        """
        prior = self.bound.parameters["coef"]
        if not isinstance(prior, PooledCoefficients):
            raise DataError(
                "The coefficients have a prior of their own, so they share no covariance."
            )
        coef = (self.sampled if self._has_uncertainty else self.values)["coef"].reshape(
            -1, *prior.shape
        )
        scatter = sum(map(prior.scatter, (coef - prior.origin) / prior.unit)) / len(coef)
        freedom = prior.upsilon + prior.shape[1] - prior.shape[0] - 1
        if freedom <= 0:
            raise DataError("Sigma has no mean unless upsilon + responses exceeds n_topics + 1.")
        return pd.DataFrame(scatter / freedom, self._topics, self._topics)
