"""The scikit-learn estimators: their conventions, and that they only translate."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ppl_models as ppl
from ppl_models.sklearn import LDA, DeepGaussianMixture, GaussianMixture, SupervisedLDA

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")

# Each estimator, with the checks that it does not pass and why.
CHECKED = [
    (GaussianMixture(2, n_starts=2), {}),
    (
        DeepGaussianMixture(2, 1, n_starts=2),
        {
            "check_sample_weight_equivalence_on_dense_data": "EM stops within its tolerance of "
            "the mode, so weighted and repeated rows give scores 1.4e-7 apart, and it asks for 1e-7"
        },
    ),
    (LDA(2, n_starts=1), {}),
    (SupervisedLDA(2, n_starts=1), {}),
    (SupervisedLDA(2, family="categorical", n_starts=1), {}),
]


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("estimator", "exceptions"), CHECKED, ids=[str(e) for e, _ in CHECKED])
def test_scikit_learns_own_checks(estimator, exceptions):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 40
    assert failed.keys() <= exceptions.keys(), failed


def test_arguments_are_kept_as_given_and_checked_when_fitting():
    estimator = clone(DeepGaussianMixture([2, 2], loadings="share", priors={"loc_1": "flat"}))
    assert estimator.get_params()["n_components"] == [2, 2]
    with pytest.raises(NotFittedError):
        estimator.predict(np.eye(6))
    with pytest.raises(ppl.DataError, match="Did you mean 'shared'"):
        estimator.fit(np.eye(6))
    assert is_classifier(SupervisedLDA(family="ordered_logistic"))
    assert is_regressor(SupervisedLDA(family="poisson"))
    assert ppl.sklearn.LDA is LDA


def test_a_mixture_gives_the_librarys_fit_in_scikit_learns_terms():
    y = ppl.datasets.simulate_clusters(600, 3, seed=1).data
    # Weights go by position, whatever their index.
    weights = pd.Series(np.arange(600) % 3, y.index[::-1])
    fit = ppl.GaussianMixture(3).fit(y, weights=weights.to_numpy(), seed=4)
    estimator = GaussianMixture(3, random_state=4).fit(y, sample_weight=weights)
    estimator = pickle.loads(pickle.dumps(estimator))
    assert estimator.fit_.params.identical(fit.params)
    np.testing.assert_array_equal(estimator.means_, fit.params["loc"])
    np.testing.assert_array_equal(estimator.predict(y), fit.predict(y))
    assert estimator.score(y) == pytest.approx(fit.score(y) / 600)
    assert estimator.bic(y) == pytest.approx(29 * np.log(600) - 2 * fit.score(y))
    rows, components = estimator.sample(200)
    assert (estimator.predict(pd.DataFrame(rows, columns=y.columns)) == components).mean() > 0.9
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(y.iloc[:, ::-1])


@slow
@pytest.mark.ci
def test_a_search_over_a_pipeline_chooses_the_planted_mixture():
    y = ppl.datasets.simulate_clusters(600, 3, seed=1).data
    pipeline = make_pipeline(StandardScaler(), GaussianMixture())
    grid = {
        "gaussianmixture__n_components": [1, 3],
        "gaussianmixture__covariance": ["spherical", "VVE"],
    }
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(y.mask(y > y.max() - 0.1))
    assert search.best_params_ == {name: values[1] for name, values in grid.items()}


@slow
@pytest.mark.ci
def test_a_deep_mixtures_scores_feed_a_pipeline_as_a_frame():
    y, truth, clusters = ppl.datasets.simulate_deep_clusters(600, seed=1)
    y = y.set_axis([f"row {i}" for i in range(600)])
    deep = DeepGaussianMixture((2, 2), (2, 1)).set_output(transform="pandas")
    inner = truth.predict(y, layer=2)
    assert make_pipeline(deep, LogisticRegression()).fit(y, inner).score(y, inner) > 0.95
    scores = deep.transform(y)
    assert scores.index.equals(y.index)
    assert scores.columns.tolist() == ["deepgaussianmixture0", "deepgaussianmixture1"]
    np.testing.assert_allclose(deep.means_, y.groupby(clusters.to_numpy()).mean(), atol=0.1)


@pytest.fixture(scope="module")
def reviews():
    """Texts on two subjects, and the share of the second in each."""
    rng = np.random.default_rng(0)
    subjects = [["cat", "dog", "fur", "paw"], ["tax", "bank", "debt", "loan"]]
    shares = rng.beta(0.5, 0.5, 120)
    texts = [
        " ".join(rng.choice(subjects[int(rng.random() < share)]) for _ in range(40))
        for share in shares
    ]
    return texts, shares


@slow
@pytest.mark.ci
def test_a_search_over_texts_chooses_the_planted_topics(reviews):
    pipeline = make_pipeline(CountVectorizer(), LDA())
    search = GridSearchCV(pipeline, {"lda__n_topics": [1, 2]}, cv=2, error_score="raise")
    words, topics = search.fit(reviews[0]).best_estimator_
    top = words.get_feature_names_out()[topics.components_.argsort(1)[:, -4:]]
    assert sorted(map(sorted, top)) == [
        ["bank", "debt", "loan", "tax"],
        ["cat", "dog", "fur", "paw"],
    ]


@slow
@pytest.mark.ci
def test_supervised_topics_regress_and_classify(reviews):
    counts, shares = CountVectorizer().fit_transform(reviews[0]), reviews[1]
    assert cross_val_score(SupervisedLDA(2), counts, shares, cv=2).min() > 0.85
    labels = np.where(shares > 0.5, "money", "pets")
    assert cross_val_score(SupervisedLDA(2), counts, labels, cv=2, scoring="roc_auc").min() > 0.9

    grades = pd.cut(pd.Series(shares, range(120, 0, -1)), 3, labels=["low", "mid", "high"])
    ordered = SupervisedLDA(2).fit(counts, grades)
    assert ordered.fit_.families.tolist() == ["ordered_logistic"]
    assert ordered.classes_.tolist() == ["high", "low", "mid"]
    assert ordered.predict_proba(counts)[shares > 0.9, 0].min() > 0.5
    assert ordered.score(counts, grades) > 0.75

    both = pd.DataFrame({"share": np.where(shares > 0.1, shares, np.nan), "subject": labels})
    mixed = SupervisedLDA(2).fit(counts, both)
    assert (mixed.predict(counts)[:, 1] == labels).mean() > 0.85
    assert mixed.score(counts, both) > 0.85
    assert not hasattr(mixed, "predict_proba")
