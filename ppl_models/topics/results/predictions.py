"""What users ask of a fitted supervised topic model."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import ndtr, ndtri

from ppl_models.core.errors import DataError, require_probability
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import each_draw
from ppl_models.results import lazy
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.corpus.responses import Responses
from ppl_models.topics.kernel import queries
from ppl_models.topics.parameters import PooledCoefficients
from ppl_models.topics.responses import ResponseGroup, expected
from ppl_models.topics.results.base import DRAWS, PARTS
from ppl_models.topics.results.queries import TopicQueries

# The points on which a probability's interval is found, and the most numbers held for that at once.
_POINTS, _MOST_NUMBERS = 255, 2**22

type Moments = Float[np.ndarray, "draw document column"]
type ByOutcome = Float[np.ndarray, "document response outcome"]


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


def _probability_limits(
    group: ResponseGroup, values: Values, mean: np.ndarray, sd: np.ndarray, levels: np.ndarray
) -> Float[np.ndarray, "2 document response outcome"]:
    """Quantiles of the probabilities, over a Latin hypercube of Gaussian predictors."""
    even = np.tile(ndtri((np.arange(_POINTS) + 0.5) / _POINTS)[:, None], mean.shape[1])
    noise = np.random.default_rng(0).permuted(even, axis=0)

    def limits(rows: np.ndarray) -> np.ndarray:
        points = (mean[rows] + sd[rows] * noise[:, None]).reshape(-1, mean.shape[1])
        found = expected(group, values, points)
        return np.quantile(found.reshape(_POINTS, len(rows), *found.shape[1:]), levels, 0)

    n_parts = min(len(mean), mean.size * _POINTS // _MOST_NUMBERS + 1)
    return np.concatenate(list(map(limits, np.array_split(np.arange(len(mean)), n_parts))), 1)


def _limits(
    group: ResponseGroup, sample: Values, centres: Moments, variances: Moments, prob: float
) -> Float[np.ndarray, "2 document response outcome"]:
    """The interval of a number or a count itself, or of the probability of a label."""
    levels = np.array([1 - prob, 1 + prob]) / 2
    if group.family == "normal":
        sds = np.sqrt(group.of_columns(variances) + sample["sigma"][:, None, :, None] ** 2)
        return np.array([_quantile(level, group.of_columns(centres), sds) for level in levels])
    mean, variance = centres.mean(0), variances.mean(0) + centres.var(0)
    if group.family != "poisson":
        values = {name: own.mean(0) for name, own in sample.items() if name != "topics"}
        return _probability_limits(group, values, mean, np.sqrt(variance), levels)
    from scipy.stats import nbinom

    rate = expected(group, {}, mean, variance)
    size = 1 / np.expm1(group.of_columns(variance).clip(1e-6, 30))
    return nbinom.ppf(levels[:, None, None, None], size, size / (size + rate))


def _no_predictions(fit: "ResponseQueries", _: object, options: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(columns=fit._outcomes, dtype=float)
    return table if options["interval"] is None else pd.concat(dict.fromkeys(PARTS, table), axis=1)


class ResponseQueries(TopicQueries):
    """The methods that `SupervisedFit` adds, other than its plots."""

    @property
    def _responses(self) -> Responses:
        assert self.bound.responses is not None
        return self.bound.responses

    @property
    def families(self) -> pd.Series:
        """The family of each response."""
        names = pd.Index(self._responses.names, name="response", tupleize_cols=False)
        return pd.Series([family for _, family, _ in self._responses.each], names, name="family")

    @property
    def levels(self) -> dict[Hashable, list[Hashable]]:
        """The levels of each response that has them, in order.

        The coefficients and predictions of a Bernoulli response are for its second level.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> data, topics = (ppl.Corpus([[3, 1], [0, 2]]), ["no", "yes"]), [[0.9, 0.1], [0.1, 0.9]]
        >>> ppl.SupervisedLDA(2).with_params(data, topics=topics, coef=[[0], [1]]).levels
        {'y': ['no', 'yes']}
        """
        return {name: list(levels) for name, _, levels in self._responses.each if levels}

    @property
    def _outcomes(self) -> pd.Index:
        names = [name for own in self._responses.outcomes for name in own]
        return pd.Index(names, name="response", tupleize_cols=False)

    def _zbar(self, bound: BoundTopics, sample: Values) -> Iterator[np.ndarray]:
        lengths = bound.corpus.lengths[:, None]
        answers = bound.ask(queries.topic_counts, sample)
        for counts, values in zip(answers, each_draw(sample), strict=True):
            alpha = bound.concentrations(values)
            prior = alpha / alpha.sum(1, keepdims=True)
            yield np.where(lengths > 0, counts / np.maximum(lengths, 1), prior)

    def _portable(self, options: dict[str, Any]) -> Self:
        fit = super()._portable(options)
        if options.get("interval") and self.draws is None and self._has_uncertainty:
            return replace(fit, draws={"coef": self.sampled["coef"]})
        return fit

    @lazy.per_group(_no_predictions)
    def predict(
        self,
        data: Any = None,
        interval: float | None = None,
        *,
        covariates: Any = None,
        draws: int = DRAWS,
    ) -> pd.DataFrame:
        """Each document's expected responses, from its words and never from its own responses.

        A normal or Poisson response has a column of means, and a Bernoulli one has the probability
        of the second of its `levels` (1, True, or the later label). A categorical or ordered
        response has a column ``<response>_<level>`` for the probability of each level.

        Parameters
        ----------
        interval : float, optional
            The probability of a central interval: for a number or a count itself, or for a label's
            probability. The columns then have ``"mean"``, ``"lower"`` and ``"upper"`` as their
            outer level. It covers the doubt about the document's topics and the coefficients.
        covariates : frame, optional
            As for `transform`.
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
        bound, sample = self._documents(data, covariates), self._averaged(draws)
        groups = self._responses.groups

        def table(by_group: list[ByOutcome]) -> pd.DataFrame:
            pairs = zip(groups, by_group, strict=True)
            own = {j: part[:, i] for group, part in pairs for i, j in enumerate(group.responses)}
            columns = np.hstack([own[j] for j in sorted(own)])
            return pd.DataFrame(columns, bound.corpus.documents, self._outcomes)

        if interval is None and all(group.family == "normal" for group in groups):
            means = sum(map(np.matmul, self._zbar(bound, sample), sample["coef"]))
            return table([groups[0].of_columns(means / len(sample["coef"]))])
        answers = np.stack(list(bound.ask(queries.prediction, sample)))
        centres, variances = answers[:, :, 0], answers[:, :, 1]
        by_draw = list(zip(each_draw(sample), centres, variances, strict=True))
        mean = table([np.mean([expected(g, *draw) for draw in by_draw], 0) for g in groups])
        if interval is None:
            return mean
        require_probability("interval", interval)
        if self._has_uncertainty and self.method != "nuts":
            coef, zbar = self.sampled["coef"], next(self._zbar(bound, sample))
            for j, columns in enumerate(coef.reshape(-1, *coef.shape[2:]).T):
                variances[0, :, j] += (zbar @ np.atleast_2d(np.cov(columns)) * zbar).sum(1)
        limits = [_limits(group, sample, centres, variances, interval) for group in groups]
        lower, upper = (table([own[side] for own in limits]) for side in (0, 1))
        return pd.concat([mean, lower, upper], axis=1, keys=PARTS)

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
