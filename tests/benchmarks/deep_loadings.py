"""Print the manual's table of deep mixtures on real data: run it as a module."""

import itertools

import numpy as np
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from tests.conftest import Shared
from tests.mixture.test_reference import measurements

LAYERS = [((3,), (4,)), ((3, 2), (4, 2)), ((3, 2, 2), (4, 3, 2))]


def held_out(model, y):
    """The mean log density of a row in five-fold cross-validation."""
    fold = np.random.default_rng(0).permutation(len(y)) % 5
    return sum(model.fit(y[fold != i], tol=1e-6).score(y[fold == i]) for i in range(5)) / len(y)


def main():
    for name, layers, kind in itertools.product(
        ("wine", "olive"), LAYERS, ("pooled", "shared", "free")
    ):
        y, classes = measurements(Shared(), name), Shared().data(f"{name}.csv").iloc[:, 0]
        model = ppl.DeepGaussianMixture(*layers, loadings=kind)
        ari = [adjusted_rand_score(classes, model.fit(y, seed=i).predict()) for i in range(5)]
        cells = name, layers, kind, f"{min(ari):.2f} to {max(ari):.2f}", f"{held_out(model, y):.2f}"
        print("", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
