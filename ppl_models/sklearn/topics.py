"""The topic models as scikit-learn's transformers, regressors and classifiers."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from ppl_models.core.errors import DataError
from ppl_models.sklearn.estimator import Estimator
from ppl_models.tables import containers
from ppl_models.topics import model
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.responses import FamilyChoice
from ppl_models.topics.fit import SupervisedFit, TopicFit
from ppl_models.topics.responses import LOGIT_FAMILIES


@dataclass(eq=False, repr=False)
class TopicEstimator[Result: TopicFit](
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[Result]
):
    """What the two topic models share. Their data is a matrix of counts, sparse or not."""

    n_topics: int = 10
    alpha: ArrayLike | None = None
    beta: float | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        # The only tag by which scikit-learn knows that the data must be whole numbers.
        tags.input_tags.categorical = True
        return tags

    def _corpus(self, X: Any, *, reset: bool = False) -> Corpus:
        counts = validate_data(self, X, reset=reset, accept_sparse="csr")
        check_non_negative(counts, type(self).__name__)
        return Corpus(counts, self._feature_names)

    def transform(self, X: Any) -> np.ndarray:
        """Each document's expected topic proportions, given its words alone."""
        return np.array(self._fitted.transform(self._corpus(X)))

    def perplexity(self, X: Any) -> float:
        """The perplexity of half of each document's tokens given the rest; lower is better."""
        return self._fitted.perplexity(self._corpus(X))

    @property
    def components_(self) -> np.ndarray:
        """Each topic's probabilities of the words, ``(topic, word)``."""
        return np.array(self._fitted.values["topics"])

    @property
    def _n_features_out(self) -> int:
        return self._fitted.model.n_topics


@dataclass(eq=False, repr=False)
class LDA(TopicEstimator[TopicFit]):
    """`ppl_models.LDA` as a scikit-learn transformer.

    Parameters
    ----------
    n_topics, alpha, beta
        As for the model. The other arguments are those of every `Estimator`.

    Examples
    --------
    >>> from ppl_models.sklearn import LDA
    >>> LDA(2).fit_transform([[9, 8, 0, 0], [8, 9, 0, 0], [0, 0, 7, 9]]).argmax(1)
    array([0, 0, 1])
    """

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit the topics. ``y`` is ignored."""
        return self._fit(self._model(model.LDA), self._corpus(X, reset=True))

    def score(self, X: Any, y: object = None) -> float:
        """Minus the log of `perplexity`, by which a search chooses among topic models."""
        return -float(np.log(self.perplexity(X)))


def _by_position(y: Any) -> pd.DataFrame:
    """Responses as a frame that keeps their names and dtypes, but not their index."""
    y = containers.to_pandas(y)
    if not isinstance(y, pd.Series | pd.DataFrame | pd.Categorical | list | tuple):
        y = np.asarray(y)
    frame = pd.DataFrame(y).infer_objects().reset_index(drop=True)
    return frame.rename(columns={0: "y"}) if frame.shape[1] == 1 else frame


def _classes(levels: tuple[Hashable, ...], response: pd.Series) -> np.ndarray:
    """A response's levels, in the type of its values."""
    is_plain = isinstance(response.dtype, np.dtype)
    return pd.Index(levels, response.dtype if is_plain else None).to_numpy()


@dataclass(eq=False, repr=False)
class SupervisedLDA(TopicEstimator[SupervisedFit]):
    """`ppl_models.SupervisedLDA` as a scikit-learn regressor or classifier, and a transformer.

    It is a classifier if every response is a label. Without a ``family`` that is known only once it
    is fitted, so name one to have cross-validation stratify.

    Parameters
    ----------
    n_topics, alpha, beta, family, mu, upsilon, Omega, standardize
        As for the model. The other arguments are those of every `Estimator`.

    Attributes
    ----------
    classes_ : array, or a list of them for several responses
        A classifier's labels, sorted.

    Examples
    --------
    >>> from ppl_models.sklearn import SupervisedLDA
    >>> counts, y = [[9, 8, 0, 0], [0, 0, 7, 9]] * 5, ["pets", "money"] * 5
    >>> SupervisedLDA(2).fit(counts, y).predict([[0, 1, 5, 6]]).tolist()
    ['money']
    """

    _: KW_ONLY
    family: FamilyChoice = None
    mu: ArrayLike | None = None
    upsilon: float | None = None
    Omega: ArrayLike | None = None
    standardize: bool = True

    def _is_classifier(self) -> bool:
        if self.__sklearn_is_fitted__():
            return all(len(levels) for levels in self._levels)
        listed = self.family if isinstance(self.family, list | tuple) else [self.family]
        return all(isinstance(family, str) and family in LOGIT_FAMILIES for family in listed)

    def _may_classify(self) -> bool:
        return self._is_classifier() or (self.family is None and not self.__sklearn_is_fitted__())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        # The scores are poor on scikit-learn's own test data, which is not counts of words.
        if self._is_classifier():
            tags.estimator_type = "classifier"
            is_binary = isinstance(self.family, str) and self.family == "bernoulli"
            tags.classifier_tags = ClassifierTags(poor_score=True, multi_class=not is_binary)
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags(poor_score=True)
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the topics and the responses, which are matched by position. NaN is a missing one."""
        if y is None:
            raise DataError("SupervisedLDA requires y to be passed, but the target y is None.")
        specified, corpus = self._model(model.SupervisedLDA), self._corpus(X, reset=True)
        responses = _by_position(y)
        if isinstance(self.family, str) and self.family == "categorical":
            for _, response in responses.items():
                check_classification_targets(response.dropna())
                if response.nunique() == 1 and response.dtype != "category":
                    raise DataError("A classifier needs at least two classes, and y has one class.")
        self._fit(specified, corpus, y=responses)
        learnt = self.fit_.bound.responses
        assert learnt is not None
        pairs = zip(learnt.each, responses.items(), strict=True)
        self._levels = [_classes(levels, response) for (*_, levels), (_, response) in pairs]
        self._widths, self._is_vector = list(map(len, learnt.outcomes)), np.asarray(y).ndim == 1
        return self

    @property
    def classes_(self) -> np.ndarray | list[np.ndarray]:
        """A classifier's labels, sorted; for several responses, a list of such arrays."""
        check_is_fitted(self)
        if not self._is_classifier():
            raise AttributeError("Only a classifier has classes_, and these responses are numbers.")
        classes = [np.sort(levels) for levels in self._levels]
        return classes if len(classes) > 1 else classes[0]

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients ``(predictor, topic)``, on the scale of each response's link."""
        return np.array(self._fitted.values["coef"].T)

    def _expected(self, X: Any) -> list[np.ndarray]:
        """For each response, a column of means, or the probabilities of its sorted labels."""
        table = np.array(self._fitted.predict(self._corpus(X)))
        expected = np.split(table, np.cumsum(self._widths)[:-1], 1)
        for i, levels in enumerate(self._levels):
            if len(levels) > self._widths[i]:
                expected[i] = np.hstack([1 - expected[i], expected[i]])
            if len(levels):
                expected[i] = expected[i][:, np.argsort(levels)]
        return expected

    def _predictions(self, X: Any) -> list[np.ndarray]:
        return [
            np.sort(levels)[expected.argmax(1)] if len(levels) else expected[:, 0]
            for expected, levels in zip(self._expected(X), self._levels, strict=True)
        ]

    def predict(self, X: Any) -> np.ndarray:
        """Each document's expected number or most probable label, from its words alone."""
        each = self._predictions(X)
        if self._is_vector or (len(each) == 1 and self._is_classifier()):
            return each[0]
        return np.array(pd.DataFrame(dict(enumerate(each))))

    @available_if(_may_classify)
    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """The probabilities of ``classes_``; for several responses, a list of such arrays."""
        each = self._expected(X)
        return each if len(each) > 1 else each[0]

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Accuracy for labels and R² for numbers, where they are known, averaged over responses."""
        scores = []
        for predicted, levels, (_, response) in zip(
            self._predictions(X), self._levels, _by_position(y).items(), strict=True
        ):
            known = response.notna().to_numpy()
            weights = None if sample_weight is None else np.asarray(sample_weight)[known]
            metric = accuracy_score if len(levels) else r2_score
            scores.append(metric(response[known], predicted[known], sample_weight=weights))
        return float(np.mean(scores))
