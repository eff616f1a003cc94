"""A keyword that is misplaced, mistyped or another library's is refused with a remedy."""

import dataclasses
import inspect

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl

RNG = np.random.default_rng(0)
ROWS, COUNTS, Y = RNG.normal(size=(40, 2)), RNG.poisson(1, (40, 6)), np.arange(40) % 2
MIXTURE, HMM, LDA = ppl.GaussianMixture(2), ppl.HMM(2, "normal"), ppl.LDA(2)
every_family = pytest.mark.parametrize(
    ("model", "data"),
    [(MIXTURE, ROWS), (HMM, ROWS[:, 0]), (LDA, COUNTS)],
    ids=["mixture", "hmm", "topics"],
)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: MIXTURE.fit(ROWS, Y), "labels="),
        (lambda: MIXTURE.fit(ROWS, y=Y), "labels="),
        (lambda: HMM.fit(ROWS[:, 0], [20, 20]), "list of arrays"),
        (lambda: HMM.fit(ROWS[:, 0], labels=Y), "known="),
        (lambda: ppl.SupervisedLDA(2).fit(COUNTS, Y), "y="),
        (lambda: ppl.GaussianMixture(2, random_state=0), "seed= to fit"),
        (lambda: ppl.GaussianMixture(2, covariance_type="diag"), "covariance="),
        (lambda: ppl.GaussianMixture(2, max_iter=5), "belongs to fit"),
        (lambda: ppl.HMM(n_components=2), "first argument"),
        (lambda: ppl.HMMMixture(2, 2, "normal", n_iter=5), "max_iter= to fit"),
        (lambda: ppl.LDA(2, doc_topic_prior=0.1), "alpha="),
        (lambda: ppl.LDA(2, alhpa=0.1), "Did you mean 'alpha'"),
        (lambda: ppl.select([MIXTURE], pd.DataFrame(ROWS), by=0), "groupby"),
        (lambda: ppl.select(MIXTURE, ROWS), "list or dict of models"),
        (lambda: ppl.select([2, 3], ROWS), "list or dict of models"),
        (lambda: ppl.select([MIXTURE], None), "needs data"),
    ],
)
def test_the_message_names_the_remedy(call, remedy):
    with pytest.raises(ppl.DataError, match=remedy):
        call()


@every_family
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"random_state": 0}, "seed="),
        ({"n_init": 3}, "n_starts="),
        ({"n_iter": 3}, "max_iter="),
        ({"verbose": True}, "progress="),
        ({"lengths": [20, 20]}, "one array per sequence"),
        ({"sample_weight": Y}, "weights="),
        ({"method": "nuts", "num_samples": 9}, "draws="),
        ({"method": None}, "method must be one of 'em'"),
        ({"tol": "a"}, "tol must be a number"),
        ({"tol": np.nan}, "tol must be a number"),
        ({"max_iter": None}, "max_iter must be a whole number"),
        ({"accelerate": "no"}, "True or False"),
        ({"checkpoint": 3}, "path of a file"),
        ({"method": "nuts", "target_accept": "high"}, "target_accept must be a number"),
        ({"method": "svi", "guide": ["low_rank"]}, "guide must be a name"),
    ],
)
def test_fit_and_select_refuse_a_bad_option_alike(model, data, options, remedy):
    with pytest.raises(ppl.DataError, match=remedy):
        model.fit(data, **options)
    with pytest.raises(ppl.DataError, match=remedy):
        ppl.select([model], data, **options)


def test_a_model_keeps_its_own_copy_of_each_argument():
    states, fixed, alpha = ["a", "b"], {"initial": [0.5, 0.5]}, np.array([1, 2])
    hmm = ppl.HMMMixture(1, states, "normal", sequence=("id",), fixed=fixed)
    lda = ppl.LDA(2, alpha)
    states[0], fixed["initial"][0], alpha[0] = "c", 9, 9
    for model in (hmm, dataclasses.replace(hmm, order="t")):
        assert (model.clusters, model.states, model.sequence) == (1, ("a", "b"), "id")
        assert (model.emissions, model.fixed) == ({"y": "normal"}, {"initial": [0.5, 0.5]})
    assert lda.title == "LDA(2, alpha=[1.0, 2.0])"
    assert list(inspect.signature(ppl.HMMMixture).parameters)[:4] == [
        "clusters",
        "states",
        "emissions",
        "initial",
    ]


def test_a_models_signature_is_its_constructors():
    assert list(inspect.signature(ppl.GaussianMixture).parameters)[:2] == [
        "n_components",
        "covariance",
    ]
