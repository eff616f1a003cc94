"""mclust's covariance structures."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.util import potential_energy
from scipy import stats

import ppl_models as ppl
from ppl_models.mixture.parameters import covariance_matrices
from ppl_models.observations.multivariate_normal import charts
from ppl_models.observations.multivariate_normal.structures import CODES, NAMES
from tests.mixture import oracle
from tests.mixture.structure_oracle import (
    assert_has_structure,
    n_covariance_parameters,
    planted,
    rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
slow = pytest.mark.slow
CONSTRAINED = [code for code in CODES if code not in NAMES.values()]
# One for each way of finding the axes: none, common ones by two methods, and each label's own.
KINDS = ["EVI", "VEE", "VVE", "EEV"]


def clusters(code, n_rows=300, size=3, count=2, seed=0):
    rng = np.random.default_rng(seed)
    return rows(planted(code, count, size, rng), n_rows, rng)[0]


def matrices(fit, values=None):
    return covariance_matrices(values or fit.values, fit.model.structure)


def assert_fits(fit):
    assert all(np.isfinite(value).all() for value in fit.values.values())
    assert np.diff(fit.history).min(initial=0) > -1e-6
    assert_has_structure(matrices(fit), fit.model.constraint.code, 1e-5)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("has_constant", [False, True])
def test_parameters_are_counted_as_mclust_counts_them(size, has_constant):
    y = np.random.default_rng(0).normal(size=(40, size))
    y[:, 0] *= not has_constant
    for code in CODES:
        expected = 2 + 3 * size + n_covariance_parameters(code, 3, size)
        assert ppl.GaussianMixture(3, code).bind(y).n_parameters == expected, code


@pytest.mark.parametrize("code", CONSTRAINED)
def test_coordinates_reach_the_whole_structure_and_nothing_else(code):
    rng = np.random.default_rng(1)
    model = ppl.GaussianMixture(3, code)
    parameter = model.bind(clusters("VVV", size=4).round(1) * [1, 3, 0.5, 2]).parameters[
        "covariance"
    ]

    def whole(value):
        return value if value.ndim == 3 else value[..., None] * np.eye(4)

    for value in parameter.constrain(rng.normal(size=(5, parameter.size))):
        assert_has_structure(whole(value), code)
        assert (
            1 / np.diagonal(np.linalg.inv(whole(value)), 0, 1, 2) > 0.998 * parameter.floor
        ).all()
    truth = 3 * planted(code, 3, 4, rng)
    value = np.diagonal(truth, 0, 1, 2) if code[2] == "I" else truth
    for same in (
        parameter.constrain(parameter.unconstrain(value)),
        parameter.unpack(parameter.pack(value)),
    ):
        np.testing.assert_allclose(same, value, atol=1e-9)
    assert_has_structure(whole(parameter.nearest((value.T * [1, 2, 5]).T + 0.1)), code)


def test_rotation_coordinates_have_the_density_of_a_uniform_rotation():
    """The volume that small steps of the coordinates sweep out among rotations."""
    rng, size, step = np.random.default_rng(0), 4, 1e-6

    def log_ratio(point):
        moved = point + step * np.eye(len(point))
        here, near = (charts.rotation(charts.lower_triangle(x, size)) for x in (point, moved))
        volume = np.linalg.slogdet(charts.below_diagonal(here.T @ near) / step)[1]
        return volume - charts.log_uniform_rotation(charts.lower_triangle(point, size))

    assert np.ptp([log_ratio(point) for point in rng.normal(size=(4, 6))]) < 1e-4


def test_refusals_name_the_cause():
    y, unequal = clusters("VVV", 40, 2), np.array([np.eye(2), 3 * np.eye(2)])
    with pytest.raises(ppl.DataError, match="VVE"):
        ppl.GaussianMixture(2, "VVe")
    with pytest.raises(ppl.DataError, match="'E' is for one column"):
        ppl.GaussianMixture(2, "E").fit(y)
    with pytest.raises(ppl.DataError, match="for multivariate families"):
        ppl.Emission("normal", covariance="VVE")
    with pytest.raises(ppl.DataError, match="does not have the structure 'EVV'"):
        ppl.GaussianMixture(2, "EVV", fixed={"covariance": unequal}).fit(y)
    with pytest.raises(ppl.DataError, match="all of them or none"):
        fixed = {"covariance": unequal * [[[1]], [[np.nan]]]}
        ppl.GaussianMixture(2, "VEE", fixed=fixed).fit(y)


def test_released_names_are_four_of_the_codes():
    y = clusters("VVV", 40)
    for name, code in NAMES.items():
        named, coded = (ppl.GaussianMixture(2, each).bind(y) for each in (name, code))
        assert (named.layout, named.n_parameters) == (coded.layout, coded.n_parameters)


@pytest.mark.parametrize(
    ("code", "priors"),
    [
        pytest.param("VVE", "weak", marks=[slow, pytest.mark.ci]),
        *(pytest.param(code, "weak", marks=slow) for code in ("EII", "VEI", "EVV", "VEV")),
        *(pytest.param(code, "flat", marks=slow) for code in ("EVI", "VEE", "EVE")),
    ],
)
def test_em_ends_where_the_gradient_vanishes_with_missing_cells_and_weights(code, priors):
    y, rng = clusters(code), np.random.default_rng(2)
    y[rng.random(y.shape) < 0.1] = np.nan
    weights = rng.integers(1, 4, len(y))
    fit = ppl.GaussianMixture(2, code, priors=priors).fit(y, weights=weights, n_starts=1, tol=1e-14)
    assert_fits(fit)
    density = oracle.posterior(fit.values | {"covariance": matrices(fit)}, y)[0]
    assert fit.log_likelihood == pytest.approx(weights @ density, abs=1e-6)
    target = fit.problem.target
    gradient = target.evaluate(target.unconstrain(fit.values), jacobian=False).gradient
    assert np.abs(gradient).max() < 1e-2


@slow
@pytest.mark.parametrize("code", KINDS)
@pytest.mark.parametrize("priors", ["weak", "flat"])
def test_hard_columns(code, priors):
    y, model = clusters(code, 120), ppl.GaussianMixture(2, code, priors=priors)
    plain = model.fit(y)
    for scale in [1000.0, *[np.array([1000.0, 1, 1e-3])] * (code in ("EVI", "VEE"))]:
        moved = model.fit(scale * y + 1e6 * scale)
        assert (moved.predict() == plain.predict()).all()
        products = np.outer(*[scale * np.ones(3)] * 2)
        np.testing.assert_allclose(matrices(moved) / products, matrices(plain), atol=1e-3)
    constant = model.fit(np.c_[y[:, :2], np.full(len(y), 4.0)])
    assert_fits(constant)
    assert (constant.predict() == plain.predict()).mean() > 0.9
    for hard in (np.ones((20, 3)), y[:2], np.c_[y[:, :2], y[:, 0] + y[:, 1]], y.round()):
        fit = model.fit(hard)
        assert all(np.isfinite(value).all() for value in fit.values.values())
        assert np.diff(fit.history).min(initial=0) > -1e-3 * len(hard)
        assert (np.linalg.eigvalsh(matrices(fit)) > 0).all()


@slow
def test_one_column_leaves_only_the_volume():
    y = np.random.default_rng(0).normal([0, 6], [1, 2], (100, 2)).ravel()
    for letter, name, code in (("E", "tied", "EEV"), ("V", "full", "VEE")):
        fits = [ppl.GaussianMixture(2, c, priors="flat").fit(y) for c in (letter, name, code)]
        assert np.ptp([fit.bic for fit in fits]) < 1e-5


@slow
@pytest.mark.parametrize(
    ("code", "prior"),
    [("EEV", dist.InverseWishart(30.0, 90 * np.eye(2))), ("VEI", dist.LogNormal(1.0, 0.1))],
)
def test_a_users_prior_is_restricted_to_the_structure(code, prior):
    y, model = clusters(code, 100, 2), ppl.GaussianMixture(2, code, priors={"covariance": prior})
    em, by_map = model.fit(y), model.fit(y, "map")
    assert_fits(em)
    np.testing.assert_allclose(matrices(em), matrices(by_map), atol=2e-3)
    weak = ppl.GaussianMixture(2, code).fit(y)
    assert np.linalg.det(matrices(em)).min() > 1.3 * np.linalg.det(matrices(weak)).min()


@slow
def test_draws_from_a_restricted_prior_are_the_conditional_ones(x64):
    """Equal variances in two columns, each log-normal, are log-normal with half the variance."""
    model = ppl.GaussianMixture(2, "EII", priors={"covariance": dist.LogNormal(1.0, 0.4)})
    parameter = model.bind(clusters("EII", 50, 2)).parameters["covariance"]
    draws = jax.jit(jax.vmap(parameter.sample))(jax.random.split(jax.random.key(0), 1000))
    assert stats.kstest(np.log(draws[:, 0, 0]), stats.norm(1, 0.4 / 2**0.5).cdf).pvalue > 0.01


@slow
@pytest.mark.parametrize("code", ["VEI", "EVV", "VVE"])
def test_plain_numpyro_explores_the_engines_posterior(code, x64):
    y, model = clusters(code, 40).round(1), ppl.GaussianMixture(2, code)
    target, data = model.bind(y).target, model.prepare(y)
    energy = jax.jit(
        lambda z: potential_energy(model.program, (data,), {}, target.density.split(z))
    )
    for z in np.random.default_rng(0).normal(0, 0.5, (2, target.size)):
        assert -energy(z) == pytest.approx(target.evaluate(z, jacobian=True).value, rel=1e-8)


@slow
def test_fixed_known_and_saved_covariances(tmp_path):
    rng = np.random.default_rng(0)
    truth = planted("VEV", 2, 3, rng)
    y = rows(truth, 200, rng)[0]
    fixed = ppl.GaussianMixture(2, "VEV", fixed={"covariance": truth}).fit(y)
    assert fixed.n_parameters == 7
    assert (fixed.values["covariance"] == truth).all()
    fit = ppl.GaussianMixture(2, "VEV").fit(y)
    fit.save(tmp_path / "fit")
    assert ppl.load(tmp_path / "fit").bic == fit.bic
    assert fit.model.with_params(**fit.params).score(y) == pytest.approx(fit.log_likelihood)
    assert np.isfinite(fit.summary()).all().all()
    frame = pd.DataFrame(np.vstack([y, y + 1])).assign(key=np.repeat(["a", "b"], len(y)))
    assert fit.model.fit(frame, by="key")["b"].bic == pytest.approx(fit.bic)


@slow
@pytest.mark.parametrize(
    ("family", "code", "options"),
    [
        ("multivariate_normal", "diagonal", {}),
        ("multivariate_normal", "EVE", {"loc": "x"}),
        ("multivariate_student_t", "VEV", {}),
    ],
)
def test_an_hmms_emissions_take_a_structure(family, code, options, tmp_path):
    frame = pd.DataFrame(clusters(NAMES.get(code, code), 200, 2), columns=["a", "b"])
    frame["x"], frame.loc[::9, "a"] = np.cos(frame.index), np.nan
    emission = ppl.Emission(family, covariance=code, **options)
    fit = ppl.HMM(2, {("a", "b"): emission}).fit(frame, n_starts=2)
    (name,) = (name for name in fit.values if name.endswith("_matrix"))
    assert fit.converged
    assert np.diff(fit.history).min() > -1e-6
    assert_has_structure(fit.values[name], NAMES.get(code, code))
    free = ppl.HMM(2, {("a", "b"): ppl.Emission(family, **options)}).bind(frame)
    assert fit.n_parameters == free.n_parameters - 6 + n_covariance_parameters(
        NAMES.get(code, code), 2, 2
    )
    fit.save(tmp_path / "fit")
    assert ppl.load(tmp_path / "fit").model.title == fit.model.title


@slow
@pytest.mark.ci
@pytest.mark.parametrize("code", ["EVI", "VEE", "VEV"])
def test_calibration(code):
    y = clusters(code, 100, 2)
    model = ppl.GaussianMixture(2, code, priors={"weights": dist.Dirichlet(np.full(2, 4.0))})
    result = ppl.calibrate(model, y, replicates=80, chains=1, draws=300, n_starts=4)
    assert result.passed, result
