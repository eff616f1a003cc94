"""The default search reaches the optimum that a start at the true values does."""

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models.core.outliers import bulk_of
from ppl_models.inference.misfits import misfits
from tests.benchmarks.trust.scoring import plant

slow = pytest.mark.slow


def assert_reaches(fit, data, truth):
    from_truth = fit.model.fit(data, init=truth)
    assert fit.report.history[-1] > from_truth.report.history[-1] - 1


def two_levels(size=2000):
    return np.random.default_rng(0).normal(3 * (np.arange(size) // 20 % 2))


@slow
@pytest.mark.ci
@pytest.mark.parametrize("outliers", [[9999], [-1234567.8], np.linspace(-9999, 9999, 20)])
def test_outliers_do_not_hide_the_states_of_a_student_t(outliers):
    y = two_levels()
    y[97 * np.arange(len(outliers))] = outliers
    assert ppl.HMM(2, "student_t").fit(y).values["y_loc"] == pytest.approx([0, 2.94], abs=0.06)


@slow
def test_nor_those_of_another_heavy_tailed_family():
    y = two_levels()
    y[0] = 9999
    assert ppl.HMM(2, dist.Cauchy).fit(y).values["y_loc"] == pytest.approx([0, 3], abs=0.15)


def test_scattered_outliers_share_one_component():
    rng, group = np.random.default_rng(1), np.arange(600) % 2
    rows = rng.normal(size=(600, 3)) + np.outer(group, [8, 0, 0])
    rows[:12] = rng.uniform(-999, 999, (12, 3))
    found = ppl.GaussianMixture(3).fit(rows).predict()
    table = pd.crosstab(np.where(np.arange(600) < 12, 2, group), np.asarray(found))
    assert sorted(table.max(axis=0)) == [12, 294, 294]


@given(st.integers(0, 2**32), st.integers(1, 15), st.floats(2, 90))
def test_the_bulk_ignores_outliers_of_any_size(seed, count, exponent):
    points = np.random.default_rng(seed).normal(5, 2, (300, 2))
    points[:count, 0], points[-20:, 1] = 10**exponent, np.nan
    bulk = bulk_of(points)
    assert np.flatnonzero(bulk.outlying).tolist() == list(range(count))
    assert (bulk.center[0], bulk.sd[0]) == pytest.approx(
        (points[count:, 0].mean(), points[count:, 0].std())
    )


@slow
@pytest.mark.parametrize("zeros", ["forwards", "backwards", None])
@pytest.mark.parametrize("seed", range(6))
def test_a_left_to_right_chain_with_means_in_any_order(seed, zeros):
    rng = np.random.default_rng(seed)
    means = 1.5 * rng.permutation(8)
    sequences = [rng.normal(np.repeat(means, rng.geometric(1 / 12, 8))) for _ in range(10)]
    moves = 0.92 * np.eye(8) + 0.08 * np.eye(8, k=1)
    moves[-1, -1], first = 1, np.eye(8)[0]
    if zeros == "backwards":
        means, moves, first = means[::-1], moves[::-1, ::-1], first[::-1]
    truth = {"y_loc": means, "y_scale": np.ones(8)}
    if zeros:
        fixed = {"transition": np.where(moves > 0, np.nan, 0), "initial": first}
        truth |= {"transition": moves}
    else:
        fixed = {}
        truth |= {"transition": 0.99 * moves + 0.01 / 8, "initial": 0.92 * first + 0.01}
    assert_reaches(ppl.HMM(8, "normal", fixed=fixed).fit(sequences), sequences, truth)


@slow
@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_rare_cluster_that_the_sample_misses(seed, on_dask):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(20, (200_000, 2)) + np.outer(rng.integers(0, 2, 200_000), [8, 0])
    rows = np.vstack([rows, rng.normal([4, 9], 1, (100, 2))])
    frame = pd.DataFrame(rng.permutation(rows), columns=["a", "b"])
    fit = ppl.GaussianMixture(3).fit(dd.from_pandas(frame, 4) if on_dask else frame)
    truth = {"loc": [[0, 0], [8, 0], [4, 9]], "covariance": [np.eye(2)] * 3}
    assert_reaches(fit, frame, truth | {"weights": [0.4995, 0.4995, 0.001]})


@slow
def test_a_rare_state_that_the_sample_misses():
    gaps = []
    for rng in map(np.random.default_rng, range(5)):
        y = rng.normal(3 * (np.cumsum(rng.random(100_000) < 0.05) % 2))
        y[70_003:70_013] = rng.normal(9, 0.5, 10)
        model, y = ppl.HMM(3, "normal"), y.reshape(-1, 500)
        from_truth = model.fit(y, init={"y_loc": [0, 3, 9], "y_scale": [1, 1, 0.5]})
        gaps.append(from_truth.history[-1] - model.fit(y).history[-1])
    # One search in five gives the rare rows a state that also takes in a few of the others' tails.
    assert sum(gap < 1 for gap in gaps) >= 4
    assert max(gaps) < 20


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 30]))
def test_misfits_are_those_that_chance_does_not_explain(seed, n_columns):
    log_densities = -np.random.default_rng(seed).chisquare(n_columns, 20_000) / 2
    assert not len(misfits(log_densities)[0])
    log_densities[[5, 50]] -= [100, 200]
    assert misfits(log_densities)[0][:2].tolist() == [50, 5]


@slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("patients", "terms", "least"), [("longest", "", -6506.5), ("first", "acute + ", -4093)]
)
def test_random_intercepts_reach_one_optimum_on_any_seed(shared, patients, terms, least):
    visits = shared.data("fev.csv").query("fev < 999")
    sizes = visits.groupby("patient").size()
    chosen = (sizes.nlargest(20) if patients == "longest" else sizes.head(20)).index
    model = ppl.HMM(
        2,
        {"fev": ppl.Emission("normal", loc=f"{terms}(1 | patient)")},
        transition="(1 | patient)",
        sequence="patient",
        order="days",
        gaps="ignore",
    )
    fits = [model.fit(visits[visits["patient"].isin(chosen)], seed=seed) for seed in range(3)]
    for fit in fits:
        assert fit.converged
        assert least < fit.log_likelihood == pytest.approx(fits[0].log_likelihood, abs=0.01)
        coef, sd, z = (fit.values[f"fev_loc_{part}"] for part in ("coef", "sd", "z"))
        assert (np.diff(coef[:, 0] + sd * z) > 0).all()


@slow
def test_subjects_levels_do_not_take_the_place_of_a_rare_state():
    planted = plant(np.random.default_rng((27, 583)), "hmm random means", "large")[1]
    assert planted.model.subject is not None
    assert_reaches(planted.model.fit(planted.data), planted.data, planted.truth)


@slow
def test_subjects_with_skewed_effects_do_not_inflate_the_sds():
    """One state is rare, so several subjects' effects are close to having a second mode."""
    planted = plant(np.random.default_rng((51, 28)), "hmm random slopes", "small")[1]
    fit, from_truth = (planted.model.fit(planted.data, init=init) for init in (None, planted.truth))
    assert fit.log_likelihood > from_truth.log_likelihood - 1
    assert fit.values["y0_loc_sd"].max() < 1.5 * planted.truth["y0_loc_sd"].max()
