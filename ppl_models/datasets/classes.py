"""Simulated latent classes, and mixtures of regressions."""

import numpy as np
import pandas as pd

from ppl_models.core.errors import require_count
from ppl_models.datasets.simulated import Simulated
from ppl_models.inference.engines import random_state
from ppl_models.mixture.general.fit import GeneralMixtureFit
from ppl_models.mixture.general.model import Mixture
from ppl_models.observations.emission import Emission


def _from_truth(
    truth: GeneralMixtureFit, covariates: pd.DataFrame, rng: np.random.Generator
) -> Simulated:
    rows = truth.simulate(covariates, seed=int(rng.integers(2**31)), components=True)
    return Simulated(
        rows.drop(columns="component_1"), truth, rows["component_1"].rename("component")
    )


def simulate_classes(
    n_rows: int = 1000, n_items: int = 6, n_components: int = 3, *, seed: int = 0
) -> Simulated:
    """Simulate a survey whose answers come from latent classes that ``age`` predicts.

    The items ``q1``, ``q2``, ... are answered "no" or "yes". The first class seldom says yes and
    the last mostly does. Each one between says yes to its own share of the items.

    Parameters
    ----------
    n_rows, n_items, n_components : int
        The numbers of respondents, items and classes.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.datasets.simulate_classes(n_items=3).data.columns.tolist()
    ['age', 'q1', 'q2', 'q3']
    """
    for name, count in [("n_rows", n_rows), ("n_items", n_items), ("n_components", n_components)]:
        require_count(name, count)
    rng, items = random_state(seed), [f"q{j + 1}" for j in range(n_items)]
    reach = np.linspace(0, n_items, n_components)[:, None]
    agrees = np.where(np.arange(n_items)[::-1] < reach, 0.85, 0.15)
    agrees += rng.uniform(-0.05, 0.05, agrees.shape)
    probs = {
        f"{item}_probs": pd.DataFrame({"no": 1 - own, "yes": own})
        for item, own in zip(items, agrees.T, strict=True)
    }
    slopes = 0.04 * (np.arange(n_components) - (n_components - 1) / 2)
    model = Mixture(n_components, dict.fromkeys(items, "categorical"), membership="age")
    truth = model.with_params(membership_coef=[-50 * slopes, slopes], **probs)
    return _from_truth(truth, pd.DataFrame({"age": rng.integers(18, 83, n_rows)}), rng)


def simulate_regressions(
    n_rows: int = 400, n_covariates: int = 1, n_components: int = 2, *, seed: int = 0
) -> Simulated:
    """Simulate a response ``y`` that follows one of several crossing lines in ``x1``, ``x2``, ...

    Parameters
    ----------
    n_rows, n_covariates, n_components : int
        The numbers of rows, of standard normal covariates, and of equally likely regressions.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.datasets.simulate_regressions().truth.params["y_loc_coef"].values.tolist()
    [[0.0, -1.0], [1.0, 1.0]]
    """
    sizes = {"n_rows": n_rows, "n_covariates": n_covariates, "n_components": n_components}
    for name, count in sizes.items():
        require_count(name, count)
    rng, names = random_state(seed), [f"x{j + 1}" for j in range(n_covariates)]
    number = np.arange(n_components)
    others = rng.standard_normal((n_components, n_covariates - 1))
    truth = Mixture(n_components, {"y": Emission("normal", loc=" + ".join(names))}).with_params(
        weights=np.full(n_components, 1 / n_components),
        y_loc_coef=np.column_stack([number, 2 * number - number[-1], others]),
        y_scale=rng.uniform(0.3, 0.6, n_components),
    )
    return _from_truth(
        truth, pd.DataFrame(rng.standard_normal((n_rows, n_covariates)), columns=names), rng
    )
