import ppl_models as ppl
from tests.contract import Case


def clusters():
    return ppl.datasets.simulate_clusters(3000, 2, 2, seed=3).data


def planes():
    return ppl.datasets.simulate_deep_clusters(2000, 8, 2, 1, seed=2).data


CASES = [
    Case("mixture", ppl.GaussianMixture(2), clusters),
    # One layer, since with more the data leaves ridges on which no two engines need agree.
    Case("factor_mixture", ppl.DeepGaussianMixture(2, 1), planes),
]
