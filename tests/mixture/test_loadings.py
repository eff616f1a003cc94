"""Shared and pooled loadings: their likelihood, prior, M-step, symmetries and parameter counts."""

from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import linalg, stats
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from tests.mixture import oracle
from tests.mixture.test_em import assert_stationary
from tests.mixture.test_exactness import information_rank

slow = pytest.mark.slow
tied = pytest.mark.parametrize("kind", ["shared", "pooled"])


def planted(kind, n_columns=6, sizes=(2, 2), depths=(2, 1), spread=0.0, separation=10.0):
    """Known parameters, whose components' loadings differ by about ``spread``."""
    free = ppl.datasets.simulate_deep_clusters(
        1, n_columns, sizes, depths, separation=separation, seed=1
    ).truth
    model, values = replace(free.model, loadings=kind), dict(free.values)
    for number, own in enumerate(model.kinds_of_loadings, 1):
        each = values[f"loadings_{number}"]
        near = {"shared": each[0], "pooled": each[0] + spread * each, "free": each}
        values[f"loadings_{number}"] = near[own]
    return model.with_params(**values)


def test_shared_loadings_are_one_matrix_with_the_exact_likelihood():
    truth = planted("shared")
    y = oracle.with_gaps(truth.simulate(6))
    assert truth.params["loadings_1"].dims == ("column", "factor_1")
    density, _, means = oracle.posterior(truth.values, y)
    np.testing.assert_allclose(truth.score_samples(y), density)
    np.testing.assert_allclose(truth.transform(y), means[:, 6:8])
    assert [panel.get_title() for panel in truth.plot_loadings()] == ["all components"]


def test_the_counts_of_one_layer_are_the_textbooks():
    k, p, q = 3, 27, 4
    y, matrix = np.random.default_rng(0).normal(size=(40, p)), p * q - q * (q - 1) // 2
    for kind, matrices in (("shared", 1), ("pooled", k), ("free", k)):
        bound = ppl.DeepGaussianMixture(k, q, loadings=kind).bind(y)
        assert bound.n_parameters == k - 1 + 2 * k * p + matrices * matrix


@slow
@pytest.mark.parametrize(
    "architecture",
    [
        ("shared", 4, (2,), (3,)),
        ("shared", 27, (3, 2), (4, 2)),
        (("shared", "free"), 7, (2, 2), (3, 2)),
        (("free", "shared"), 27, (3, 3), (4, 1)),
    ],
    ids=str,
)
def test_the_count_is_the_rank_of_the_information(architecture, x64):
    truth = planted(*architecture, separation=1)
    assert truth.n_parameters == information_rank(truth)


def test_bad_kinds_are_refused():
    with pytest.raises(ppl.DataError, match="Did you mean 'shared'"):
        ppl.DeepGaussianMixture(loadings="share")
    with pytest.raises(ppl.DataError, match="one for each of 2 layers"):
        ppl.DeepGaussianMixture(loadings=["free"])
    with pytest.raises(ppl.DataError, match="loadings_1"):
        ppl.DeepGaussianMixture(loadings="shared", order_by="loadings_1", columns=list("abcdef"))


def test_a_fit_saved_before_there_was_a_choice_has_free_loadings():
    fit = ppl.load(Path(__file__).parents[1] / "fixtures" / "format_1_deep_mixture.nc")
    assert (fit.model.loadings, ppl.DeepGaussianMixture().loadings) == ("free", "pooled")


def pooled_parameter():
    """Three components, four columns and one factor, with one entry fixed."""
    fixed, y = np.full((3, 4, 1), np.nan), np.random.default_rng(0).gamma(2, size=(50, 4))
    fixed[0, 3] = 0.5
    bound = ppl.DeepGaussianMixture(3, 1, fixed={"loadings_1": fixed}).bind(y * [1, 2, 3, 4])
    return bound.parameters["loadings_1"], bound.encoding


def test_the_pooled_prior_is_a_normal_mean_and_a_multivariate_t_about_it(x64):
    parameter, encoding = pooled_parameter()
    value = parameter.nearest(np.random.default_rng(1).normal(size=(3, 4, 1)))
    pooled, sd, local = value[:, :3, 0], encoding.sd[:3], encoding.local[:3]
    contrasts = linalg.null_space(np.ones((1, 3))).T @ pooled
    expected = (
        stats.norm(0, np.sqrt(3) * sd).logpdf(pooled.sum(0) / np.sqrt(3)).sum()
        + stats.multivariate_t(None, np.diag(np.tile(0.2 * local, 2) ** 2), 2).logpdf(
            contrasts.ravel()
        )
        + stats.norm(0, encoding.sd[3]).logpdf(value[1:, 3]).sum()
    )
    assert jax.jit(parameter.full_log_prior)(value) == pytest.approx(expected)


@slow
def test_draws_of_the_pooled_prior_follow_it(x64):
    parameter, encoding = pooled_parameter()
    draws = np.asarray(parameter.distribution().sample(jax.random.key(0), (4000,)))[..., 0]
    assert (draws[:, 0, 3] == 0.5).all()
    between = (draws[..., :3].var(1, ddof=1) / (0.2 * encoding.local[:3]) ** 2).mean(1)
    assert stats.kstest(between, stats.f(6, 2).cdf).pvalue > 0.01
    assert stats.kstest(draws[..., 1].mean(1) / encoding.sd[1], "norm").pvalue > 0.01
    assert stats.kstest(draws[:, 1, 3] / encoding.sd[3], "norm").pvalue > 0.01


def test_no_linear_map_of_inner_factors_makes_loadings_more_alike(x64):
    truth, rng = planted("pooled", spread=0.3), np.random.default_rng(0)
    parameter = truth.model.bind(truth.simulate(6)).parameters["loadings_1"]
    value = truth.values["loadings_1"]
    before, after = (
        float(parameter.likeness(v)) for v in (value, value @ rng.normal(size=(2, 2)) / 1e3)
    )
    assert before < -1
    assert after == pytest.approx(before, 1e-5)


@tied
def test_alignment_undoes_a_change_of_factors(kind):
    truth, turn = planted(kind, 7, (3, 2), (3, 2), 0.3), linalg.expm([[0, 1], [-1, 0]])
    v, change = truth.values, np.diag([2, -1, 0.5])[[1, 2, 0]]
    moved = v | {
        "loadings_1": v["loadings_1"] @ np.linalg.inv(change),
        "loc_2": v["loc_2"] @ change.T,
        "loadings_2": change @ v["loadings_2"] @ turn,
        "noise_2": v["noise_2"] @ change.T**2,
    }
    labels, y = truth.problem.labels, truth.simulate(3)
    canonical = labels.canonical(moved)
    np.testing.assert_allclose(oracle.posterior(canonical, y)[0], oracle.posterior(v, y)[0])
    aligned, _ = labels.align({name: value[None] for name, value in moved.items()}, v)
    for name, value in v.items():
        np.testing.assert_allclose(aligned[name][0], value, atol=1e-8)


def with_fixed(shape, *cells):
    fixed = np.full(shape, np.nan)
    for cell in cells:
        fixed[cell] = 0.3
    return fixed


@slow
@pytest.mark.parametrize(
    "model",
    [
        ppl.DeepGaussianMixture(2, 2),
        ppl.DeepGaussianMixture((2, 2), (2, 1), loadings="shared"),
        ppl.DeepGaussianMixture(
            (2, 2),
            (2, 1),
            priors={"loc_1": dist.StudentT(4, 0, 5)},
            fixed={"loadings_1": with_fixed((2, 6, 2), (0, 0, 0), (1, 2, 1))},
        ),
        ppl.DeepGaussianMixture(
            2,
            2,
            loadings="shared",
            priors={"loadings_1": dist.StudentT(4, 0, 0.5)},
            fixed={"loadings_1": with_fixed((6, 2), (0, 1)), "loc_1": with_fixed((2, 6), (0, 0))},
        ),
        ppl.DeepGaussianMixture(2, 2, loadings="shared", priors="flat"),
    ],
    ids=lambda model: model.title,
)
def test_em_never_falls_and_ends_at_a_maximum(model):
    y = planted("pooled", spread=0.3).simulate(300)
    fit = model.fit(y, n_starts=3, tol=1e-12)
    assert_stationary(fit, 0.05)
    plain = model.fit(y, n_starts=1, tol=1e-13, max_iter=10_000, accelerate=False, init=fit)
    assert plain.history[-1] == pytest.approx(fit.history[-1], abs=1e-3)
    for name, held in model.fixed.items():
        np.testing.assert_array_equal(np.where(np.isnan(held), np.nan, fit.values[name]), held)


@slow
@pytest.mark.ci
def test_the_amount_of_pooling_is_learnt():
    """Pooled loadings predict about as well as the better of the other two kinds."""
    for spread, wrong in ((0, "free"), (1, "shared")):
        truth = planted("pooled", 12, (3,), (2,), spread)
        y, new = truth.simulate(150), truth.simulate(4000, seed=1)
        score = {
            kind: ppl.DeepGaussianMixture(3, 2, loadings=kind).fit(y).score(new) / len(new)
            for kind in ("free", "shared", "pooled")
        }
        assert score["pooled"] > max(score.values()) - 0.05
        assert score["pooled"] > score[wrong] + 0.1


@slow
@tied
def test_units_weights_keys_and_partitions_change_nothing(kind):
    rows = planted("pooled", spread=0.3).simulate(300, components=True)
    y, model = rows.iloc[:, :6], ppl.DeepGaussianMixture(2, 2, loadings=kind)
    fit, unit = model.fit(y, tol=1e-13), np.array([1e3, 1, 1, 1e-3, 1, 1])
    assert adjusted_rand_score(rows["component_1"], fit.predict()) > 0.95

    def assert_same(other, scale=1):
        wanted = fit.paths["covariance"] * np.outer(scale, scale)
        np.testing.assert_allclose(other.paths["covariance"] / wanted, 1, rtol=2e-3)

    assert_same(model.fit(y * unit + 1e4, tol=1e-13), unit)
    assert_same(model.fit(y.assign(site="a"), by="site", tol=1e-13)["a"])
    assert_same(model.fit(dd.from_pandas(y, 3), tol=1e-13))
    fit = model.fit(y.iloc[np.r_[:300, :100]], tol=1e-13)
    assert_same(model.fit(y, weights=1 + (np.arange(300) < 100), tol=1e-13))


@slow
@tied
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_degenerate_rows_fit(kind):
    y = planted("pooled", spread=0.3).simulate(300)
    model = ppl.DeepGaussianMixture((2, 2), (2, 1), loadings=kind)
    for rows in (y.iloc[[0] * 30], y.assign(x2=7.0), y[:4], y[:1], y.assign(x2=y["x1"])):
        oracle.assert_fits(model.fit(rows, n_starts=4, max_iter=500))


@slow
@tied
def test_the_enumerated_program_has_the_engines_density(kind, x64):
    from numpyro.contrib import funsor

    truth = planted(kind, spread=0.3)
    data, model = truth.model.prepare(truth.simulate(20)), truth.model
    summed = funsor.log_density(
        funsor.enum(model.enumerated_program, -2), (data,), {}, truth.values
    )
    assert summed[0] == pytest.approx(log_density(model.program, (data,), {}, truth.values)[0])


@slow
@pytest.mark.ci
@tied
def test_calibration(kind):
    y = planted("pooled", 4, (2,), (1,), separation=3).simulate(60)
    priors = {"weights_1": dist.Dirichlet(np.full(2, 6.0)), "noise_1": dist.LogNormal(-1, 0.3)}
    model = ppl.DeepGaussianMixture(2, 1, loadings=kind, priors=priors)
    result = ppl.calibrate(model, y, replicates=60, chains=2, draws=200, n_starts=4)
    assert result.passed, result
