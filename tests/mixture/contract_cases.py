import numpy as np

import ppl_models as ppl
from tests.contract import Case
from tests.mixture import structure_oracle


def clusters():
    return ppl.datasets.simulate_clusters(3000, 2, 2, seed=3).data


def structured(code):
    def data():
        rng = np.random.default_rng(3)
        return structure_oracle.rows(structure_oracle.planted(code, 2, 3, rng), 3000, rng)[0]

    return data


def planes():
    """Loadings of one size, so that no column's noise is confounded with the factor."""
    truth = ppl.DeepGaussianMixture(2, 1).with_params(
        weights_1=[0.45, 0.55],
        loc_1=np.outer([-2, 2], np.ones(5)),
        loadings_1=np.array([[1, 1, -1, 1, 1], [1, -1, 1, 1, 1]])[..., None],
        noise_1=0.5,
    )
    return truth.simulate(3000)


def parallel_planes():
    truth = ppl.DeepGaussianMixture(2, 1, loadings="shared").with_params(
        weights_1=[0.45, 0.55],
        loc_1=np.outer([-2, 2], np.ones(5)),
        loadings_1=np.array([1, 1, -1, 1, 1])[:, None],
        noise_1=0.5,
    )
    return truth.simulate(3000)


def classes():
    """Items and a measurement whose classes a covariate predicts, with a few missing cells."""
    simulated = ppl.datasets.simulate_classes(3000, 3, 2, seed=3)
    data = simulated.data
    data["score"] = 3.0 * simulated.states + np.random.default_rng(3).standard_normal(len(data))
    return data.assign(q1=data["q1"].where(data.index % 10 > 0))


EMISSIONS = dict.fromkeys(["q1", "q2", "q3"], "categorical") | {"score": "normal"}

CASES = [
    Case(
        "latent_classes", ppl.Mixture(2, EMISSIONS, membership="age"), classes, slow=True, ci=True
    ),
    Case("mixture", ppl.GaussianMixture(2), clusters),
    Case("common_axes", ppl.GaussianMixture(2, "VVE"), structured("VVE"), slow=True),
    Case("common_shape", ppl.GaussianMixture(2, "VEE"), structured("VEE"), slow=True),
    # One layer, since with more the data leaves ridges on which no two engines need agree.
    Case("factor_mixture", ppl.DeepGaussianMixture(2, 1), planes),
    Case(
        "shared_loadings",
        ppl.DeepGaussianMixture(2, 1, loadings="shared"),
        parallel_planes,
        slow=True,
    ),
]
