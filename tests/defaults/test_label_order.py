"""Labels are in the order that a user means, by default and under ``order_by=``."""

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models.inference.ordering import by_mean_or_spread

STATE = np.arange(600) // 20 % 2
RNG = np.random.default_rng(0)
# The state with the lower mean is the wider one.
SERIES = RNG.normal(8 * STATE, 2 - STATE)
GROUP = np.repeat([0, 1, 2], [300, 100, 200])
CLUSTERS = pd.DataFrame(
    RNG.normal(size=(600, 3)) + np.array([[0, 9, 0], [9, 18, 9], [18, 0, 4]])[GROUP],
    columns=["z", "a", "m"],
)


def sorted_values(model, y, **values):
    """The values as the search would order them, given either way round."""
    n_states = model.n_states
    chain = {"initial": np.full(n_states, 1 / n_states), "transition": np.full((2, 2), 0.5)}
    known = model.with_params(y, **chain | values)
    labels = known.bound.labels
    first, second = (
        labels.canonical(labels.reorder(known.values, np.array(order)))
        for order in ([0, 1], [1, 0])
    )
    for name, value in first.items():
        np.testing.assert_array_equal(value, second[name])
    return first


@pytest.mark.slow
@pytest.mark.ci
def test_encamped_elk_take_the_short_steps(shared):
    elk = shared.data("elk.csv")
    elk["step"] = elk["step"].where(elk["step"] > 0)
    emissions = {"step": "gamma", "angle": "von_mises"}
    model = ppl.HMM(["encamped", "exploratory"], emissions, sequence="elk", order="t")
    params = model.fit(elk).params
    mean = params["step_concentration"] / params["step_rate"]
    assert mean.sel(state=["encamped", "exploratory"]).values == pytest.approx([0.38, 3.29], 0.05)
    by_shape = model.fit(elk, order_by="step_concentration").params
    np.testing.assert_allclose(by_shape["step_rate"], params["step_rate"][::-1], rtol=1e-4)


@pytest.mark.parametrize(
    ("emission", "values"),
    [
        ("gamma", {"y_concentration": [9, 2], "y_rate": [9, 0.2]}),
        ("exponential", {"y_rate": [5, 1]}),
        ("beta", {"y_concentration1": [9, 3], "y_concentration0": [30, 1]}),
        ("log_normal", {"y_loc": [0.1, 0], "y_scale": [0.1, 1]}),
        ("normal", {"y_loc": [0.1, -0.1], "y_scale": [1, 3]}),
        ("normal", {"y_loc": [-3, 0], "y_scale": [3, 1]}),
        ("student_t", {"y_loc": [0, 3], "y_scale": [2, 1], "y_df": [0.8, 5]}),
        ("von_mises", {"y_loc": [0.52, 0.48], "y_concentration": [20, 1]}),
        (dist.Weibull, {"y_scale": [1, 5], "y_concentration": [4, 2]}),
        (dist.Cauchy, {"y_loc": [0, 3], "y_scale": [2, 1]}),
    ],
)
def test_states_go_by_their_mean_or_else_their_spread(emission, values, x64):
    found = sorted_values(ppl.HMM(2, emission), np.linspace(0.1, 0.9, 30), **values)
    for name, value in values.items():
        np.testing.assert_allclose(found[name], value)


def test_a_spread_that_follows_from_the_mean_does_not_count(x64):
    found = sorted_values(ppl.HMM(2, "bernoulli"), [0, 1, 1], y_probs=[0.9, 0.95])
    assert found["y_probs"].tolist() == [0.9, 0.95]


@pytest.mark.parametrize("formula", ["x", "0 + C(g) + x"])
def test_covariates_are_at_their_typical_values(formula, x64):
    frame = pd.DataFrame({"y": SERIES[:40], "x": 100 + SERIES[40:80], "g": np.arange(40) % 2})
    emissions = {"y": ppl.Emission("normal", loc=formula)}
    coef = np.array([[50.0, 0], [0, 1]])[:, [0, 1] if formula == "x" else [0, 0, 1]]
    values = {"y_loc_coef": coef, "y_scale": [2, 1]}
    assert sorted_values(ppl.HMM(2, emissions), frame, **values)["y_scale"].tolist() == [2, 1]
    by_slope = ppl.HMM(2, emissions, order_by=("y_loc_coef", "x"))
    values["y_loc_coef"] = coef * np.where(coef == 1, -1, -9)
    assert sorted_values(by_slope, frame, **values)["y_scale"].tolist() == [1, 2]


def test_the_transition_orders_by_the_chance_of_staying(x64):
    values = {"y_loc": [5, 0], "y_scale": 1, "transition": [[0.6, 0.4], [0.1, 0.9]]}
    found = sorted_values(ppl.HMM(2, "normal", order_by="transition"), SERIES, **values)
    assert found["y_loc"].tolist() == [5, 0]


@given(st.integers(0, 2**32), st.integers(2, 7))
def test_the_order_ignores_units_and_the_given_order(seed, count):
    rng = np.random.default_rng(seed)
    mean, sd, shuffle = rng.normal(size=count), rng.lognormal(size=count), rng.permutation(count)
    ranks = by_mean_or_spread(mean, sd)
    again = by_mean_or_spread(1e6 * mean[shuffle] + 7, 1e6 * sd[shuffle])
    np.testing.assert_array_equal(again, ranks[shuffle])
    clearly_below = mean - mean[:, None] > 0.3 * np.maximum(sd, sd[:, None])
    assert (ranks[:, None] < ranks)[clearly_below].all()


SAMPLERS = [pytest.param(method, marks=pytest.mark.slow) for method in ("map", "svi", "nuts")]


@pytest.mark.parametrize("method", ["em", *SAMPLERS])
def test_order_by_holds_under_every_engine_and_is_saved(method, tmp_path):
    model = ppl.HMM(2, "normal", order_by="y_scale")
    start = {"y_loc": [0, 8], "y_scale": [2, 1]}
    for fit in (model.fit(SERIES, method), model.fit(SERIES, method, init=start)):
        assert fit.values["y_loc"] == pytest.approx([8, 0], abs=0.4)
        if fit.draws:
            assert (np.diff(fit.draws["y_scale"]) > 0).all()
    fit.save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").model.order_by == "y_scale"


@pytest.mark.slow
def test_order_by_holds_by_key_and_on_dask():
    frame = pd.DataFrame({"y": SERIES, "id": np.arange(600) // 100, "key": np.arange(600) // 300})
    model, parts = ppl.HMM(2, "normal", sequence="id"), dd.from_pandas(frame, npartitions=2)
    fits = [model.fit(parts, order_by="y_scale")]
    for data in (frame, parts):
        fits += model.fit(data, by="key", order_by="y_scale").values()
    for fit in fits:
        assert fit.values["y_loc"] == pytest.approx([8, 0], abs=0.6)
    mixture = ppl.GaussianMixture(3, order_by="weights").fit(dd.from_pandas(CLUSTERS, 2))
    assert mixture.values["weights"] == pytest.approx([1 / 6, 1 / 3, 1 / 2], abs=0.01)


@pytest.mark.parametrize(
    ("order_by", "expected"),
    [
        ("z", [0, 1, 2]),
        ("m", [0, 2, 1]),
        (("loc", "m"), [0, 2, 1]),
        ("weights", [2, 0, 1]),
        # Columns in order of name, whatever the frame's arrangement.
        (None, [1, 2, 0]),
        ("loc", [1, 2, 0]),
    ],
)
def test_components_go_by_the_first_column_or_what_is_named(order_by, expected):
    fit = ppl.GaussianMixture(3, order_by=order_by).fit(CLUSTERS, n_starts=3)
    np.testing.assert_array_equal(fit.predict(), np.array(expected)[GROUP])


@pytest.mark.slow
def test_the_other_models_take_order_by():
    for order_by, expected in (("z", [0, 1, 2]), ("weights_1", [2, 0, 1])):
        deep = ppl.DeepGaussianMixture(3, 1, order_by=order_by).fit(CLUSTERS)
        np.testing.assert_array_equal(deep.predict(), np.array(expected)[GROUP])
    chosen = ppl.select([ppl.GaussianMixture(3)], CLUSTERS, order_by="weights").best
    assert (np.diff(chosen.values["weights"]) > 0).all()
    (corpus, y), *_ = ppl.datasets.simulate_corpus(n_responses=1)
    for name in ("coef", "alpha"):
        topics = ppl.SupervisedLDA(3, order_by=name).fit(corpus, y=y)
        assert (topics.params[name].diff("topic") > 0).all()
    assert topics.score() == pytest.approx(ppl.SupervisedLDA(3).fit(corpus, y=y).score())
    assert ppl.HMMMixture(2, 2, "normal").ordered_by("y_scale").order_by == "y_scale"


def test_an_unknown_name_is_refused_with_a_suggestion():
    with pytest.raises(ppl.DataError, match="Did you mean 'y_scale'"):
        ppl.HMM(2, "normal", order_by="y_scal")
    with pytest.raises(ppl.DataError, match="Did you mean 'weights'"):
        ppl.GaussianMixture(3).fit(CLUSTERS, order_by="weight")
    with pytest.raises(ppl.DataError, match="Choose from 'z', 'a', 'm'"):
        ppl.GaussianMixture(3, order_by=("loc", "b")).fit(CLUSTERS)
    with pytest.raises(ppl.DataError, match="no columns or terms"):
        ppl.HMM(2, "normal", order_by=("y_loc", 0)).fit(SERIES)
    with pytest.raises(ppl.DataError, match="order_by"):
        ppl.LDA(2, order_by=["alpha"])
