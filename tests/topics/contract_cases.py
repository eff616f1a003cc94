import numpy as np

import ppl_models as ppl
from tests.contract import Case

OPTIONS = {"nuts": {"chains": 2, "draws": 500}, "svi": {"draws": 250}}


def planted():
    return ppl.datasets.simulate_corpus(
        40, 10, 2, length=30, n_responses=1, missing=0.1, alpha=0.5, beta=0.5
    ).data


def corpus():
    return planted().corpus


def labels_and_covariates():
    rng = np.random.default_rng(0)
    labels = np.where(planted().y["y0"].rank() + rng.normal(0, 15, 40) > 18, "yes", "no")
    return {"y": labels, "covariates": {"x": rng.normal(size=40)}}


CASES = [
    Case("lda", ppl.LDA(2, alpha=0.5), corpus, options=OPTIONS, em_is_map=False),
    Case(
        "supervised_lda",
        ppl.SupervisedLDA(2, alpha=0.5),
        corpus,
        inputs=lambda: {"y": planted().y},
        options=OPTIONS,
        em_is_map=False,
        slow=True,
        ci=True,
    ),
    Case(
        "topics_with_labels_and_covariates",
        ppl.SupervisedLDA(2, prevalence="x"),
        corpus,
        inputs=labels_and_covariates,
        options=OPTIONS,
        em_is_map=False,
        slow=True,
    ),
]
