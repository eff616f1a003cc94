"""AIC and BIC count only the parameters on which the data has a bearing."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": np.arange(60) // 10,
        "row": np.arange(60),
        "y": RNG.normal(size=60),
        "z": RNG.normal(size=60),
        "x": RNG.normal(size=60),
        "none": np.nan,
        "one": 1.0,
        "symbol": pd.Categorical(RNG.choice(["a", "b"], 60), ["a", "b", "c"]),
    }
)
APART = FRAME.assign(y=FRAME["y"].where(FRAME["id"] < 3), z=FRAME["z"].where(FRAME["id"] >= 3))
NORMAL, FREE = {"y": "normal"}, np.nan
NEVER_THIRD = {"initial": [FREE, FREE, 0], "transition": [[FREE, FREE, 0]] * 2 + [[FREE] * 3]}


@pytest.mark.parametrize(
    ("model", "data", "count"),
    [
        (ppl.HMM(2, NORMAL, sequence="id"), FRAME, 1 + 2 + 4),
        (ppl.HMM(2, NORMAL, sequence="row"), FRAME, 1 + 4),
        (ppl.HMM(2, NORMAL, sequence="row", transition="x"), FRAME, 1 + 4),
        (ppl.HMM(3, NORMAL, sequence="row", initial="stationary"), FRAME, 2 + 6),
        (ppl.HMM(2, NORMAL, sequence="id"), FRAME.assign(y=FRAME["y"][::10]), 1 + 4),
        (ppl.HMM(2, NORMAL | {"none": "poisson"}), FRAME, 1 + 2 + 4),
        (ppl.HMM(2, {"symbol": "categorical"}), FRAME, 1 + 2 + 2),
        (ppl.HMM(3, NORMAL, fixed=NEVER_THIRD), FRAME, 1 + 2 + 4),
        (ppl.HMM(2, NORMAL, transition="x + one + I(2 * x)"), FRAME, 1 + 4 + 4),
        (ppl.HMM(3, NORMAL, sequence="id", initial="one"), FRAME, 2 + 6 + 6),
        (ppl.HMM(2, {"y": ppl.Emission("normal", loc="x + one")}), FRAME, 1 + 2 + 6),
        (ppl.HMM(2, {("y", "z"): "multivariate_normal"}), APART, 1 + 2 + 8),
        (ppl.GaussianMixture(2, columns=["y", "z"]), FRAME, 1 + 4 + 6),
        (ppl.GaussianMixture(2, columns=["y", "z"]), APART, 1 + 4 + 4),
        (ppl.GaussianMixture(2, "tied", columns=["y", "z"]), APART, 1 + 4 + 2),
        (ppl.GaussianMixture(3, columns=["y"], fixed={"weights": [0, FREE, FREE]}), FRAME, 1 + 4),
        (ppl.LDA(2, 1, 1), np.array([[1, 2, 0, 3], [2, 0, 0, 1]]), 2 * 2),
    ],
)
def test_the_count(model, data, count):
    assert model.bind(data).n_parameters == count


def test_a_fit_on_dask_counts_alike_and_keeps_its_count(tmp_path):
    model = ppl.HMM(2, NORMAL, sequence="row")
    model.fit(dd.from_pandas(FRAME, 2), n_starts=1).save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").n_parameters == 5


@pytest.mark.slow
def test_bic_finds_three_classes_of_carcinoma(shared):
    ratings = shared.data("carcinoma.csv") - 1
    channels = dict.fromkeys(ratings, "bernoulli")
    models = {k: ppl.HMM(k, channels, sequence="id", priors="flat") for k in (2, 3, 4)}
    chosen = ppl.select(models, ratings.rename_axis("id"))
    assert chosen.table.index[0] == 3
    assert chosen.best.n_parameters == 23
