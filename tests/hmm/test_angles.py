"""Angles are on a circle: no answer depends on where it is cut."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, stats

import ppl_models as ppl
from ppl_models.core import circular
from ppl_models.core.parameters.angles import Wrapped
from ppl_models.inference import turns
from ppl_models.observations.table import FAMILIES

CHAIN = {"initial": [0.5, 0.5], "transition": [[0.9, 0.1], [0.1, 0.9]]}
MODEL = ppl.HMM(2, "von_mises")
SLOW = pytest.mark.slow


def apart(a, b):
    return np.abs(np.angle(np.exp(1j * (np.asarray(a) - np.asarray(b)))))


def two_states(n=400):
    second = np.arange(n) // 20 % 2
    return np.random.default_rng(0).vonmises(np.pi - 2.2 * second, 3 + 3 * second)


def test_circular_statistics_agree_with_scipy():
    draws = np.random.default_rng(0).vonmises([3.1, -1], 4, (20_000, 2))
    assert apart(circular.mean(draws), stats.circmean(draws, axis=0)).max() < 1e-12
    weighted = circular.mean([3.0, -3.0], weights=[2, 1])
    assert apart(weighted, stats.circmean([3.0, 3.0, -3.0])) < 1e-12
    ends = np.add.outer(stats.vonmises(4).interval(0.9), [3.1, -1])
    np.testing.assert_allclose(circular.interval(draws.T, 0.9, 1), ends, atol=0.03)
    np.testing.assert_allclose(circular.wrap(np.array([np.pi, 7.0])), [-np.pi, 7 - 2 * np.pi])


@pytest.mark.parametrize(
    "prior", [dist.Normal(3.0, 2.0), dist.VonMises(3.0, 2.0), dist.Uniform(0, 6.28)], ids=type
)
def test_a_prior_on_an_angle_is_a_density_without_a_cut(prior, x64):
    grid = np.linspace(-np.pi, np.pi, 2001)
    density, later = (np.exp(Wrapped.of(prior).log_prob(grid + shift)) for shift in (0, 4 * np.pi))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose([*density, density[0]], [*later, density[-1]])


def test_the_weights_of_a_window_sum_to_one_over_the_turns(x64):
    window = turns.Window(np.array([0]), np.array([0.4]))
    for angle in (0.4, 2.0, 3.6):
        copies = angle + 2 * np.pi * np.arange(-3, 4)
        assert sum(np.exp(window.log_weight(z[None])) for z in copies) == pytest.approx(1)


def test_the_mean_is_the_resultant_vector(x64):
    mean = FAMILIES["von_mises"].mean({"loc": np.array([3.1]), "concentration": np.array([1.5])})
    expected = [stats.vonmises(1.5).expect(lambda x: part(x + 3.1)) for part in (np.cos, np.sin)]
    np.testing.assert_allclose(mean, [expected])


def test_states_across_the_cut_are_aligned_and_close():
    known = MODEL.with_params(**CHAIN, y_loc=[3.14, 1.5], y_concentration=[2, 2])
    swapped = known.values | {"y_loc": np.array([1.5, -3.14])}
    assert known.problem.labels.distances([swapped], known.values) < 0.01


@SLOW
@pytest.mark.parametrize("method", ["em", "map", "svi", "nuts"])
def test_rotating_the_data_rotates_the_fit_and_nothing_else(method):
    y = two_states()
    plain = MODEL.fit(y, method)
    assert apart(plain.params["y_loc"], [np.pi - 2.2, np.pi]).max() < 0.15
    for rotation, middle in ((1.0, 0), (2.2, 0), (-3.0, np.pi)):
        data = circular.wrap(y + rotation, middle)
        fit, tolerance = MODEL.fit(data, method), 0.02 if method == "nuts" else 1e-4
        assert fit.trustworthy and len(fit.report.mode_scores) == 1
        assert apart(fit.params["y_loc"], plain.params["y_loc"] + rotation).max() < tolerance
        assert (np.abs(fit.params["y_loc"] - middle) <= np.pi).all()
        np.testing.assert_allclose(fit.summary()["sd"], plain.summary()["sd"], rtol=0.15)
        np.testing.assert_allclose(fit.summary("y_loc")["mean"], fit.params["y_loc"], atol=0.01)
        np.testing.assert_allclose(fit.residuals(), plain.residuals(), atol=10 * tolerance)
        assert (np.abs(fit.simulate()["y"] - middle) <= np.pi).all()


@SLOW
def test_replicates_are_on_the_turn_of_the_data():
    y = two_states() % (2 * np.pi)
    fit = MODEL.fit(y)
    tree = fit.posterior_predictive()
    np.testing.assert_array_equal(tree["observed_data"]["y"], y)
    replicates = tree["posterior_predictive"]["y"][0, :20].to_numpy()
    assert stats.ks_2samp(replicates.ravel(), y).pvalue > 0.01
    assert fit.plot_emissions().lines[-1].get_ydata().sum() == pytest.approx(1)
    assert "duplicate" not in repr(fit.diagnose())
    fit.plot_engines(MODEL.fit(y, "svi"))


@SLOW
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("method", ["svi", "nuts"])
@pytest.mark.parametrize("prior", ["weak", dist.Uniform(-np.pi, np.pi), dist.VonMises(-2.5, 1.0)])
def test_a_diffuse_posterior_across_the_cut_is_the_exact_one(prior, method):
    y = np.array([3.0, -2.9, 2.2, -2.0])
    model = ppl.HMM(1, "von_mises", priors={"y_loc": prior}, fixed={"y_concentration": 0.4})
    resultant = 0.4 * np.exp(1j * y).sum() + isinstance(prior, dist.VonMises) * np.exp(-2.5j)
    fit, exact = model.fit(y, method), stats.vonmises(np.abs(resultant))
    row = fit.summary().iloc[0]
    assert fit.converged and apart(row["mean"], np.angle(resultant)) < 0.1
    assert row["mean"] == pytest.approx(fit.params["y_loc"].item())
    assert az.summary(fit.idata, round_to="none")["mean"].item() == pytest.approx(
        row["mean"], abs=0.05
    )
    assert row["sd"] == pytest.approx(exact.std(), rel=0.07 if method == "nuts" else 0.2)


@SLOW
def test_a_prior_on_an_arc_may_cross_the_cut():
    y = np.random.default_rng(0).vonmises(-3.0, 5, 200)
    fit = ppl.HMM(1, "von_mises", priors={"y_loc": dist.Uniform(2.5, 4.0)}).fit(y)
    assert fit.params["y_loc"].item() == pytest.approx(stats.circmean(y), abs=1e-4)


@SLOW
def test_residuals_of_known_parameters_are_measured_from_minus_pi():
    known, y = ppl.HMM(1, "von_mises").with_params(y_loc=3.0, y_concentration=2), two_states(50)
    below = stats.vonmises(2, 3.0).cdf
    expected = stats.norm.ppf(below(y) - below(-np.pi))
    np.testing.assert_allclose(known.residuals(y % (2 * np.pi))["y"], expected, atol=1e-8)


def test_values_a_turn_apart_are_the_same():
    model = ppl.HMM(2, "von_mises", fixed={"y_loc": [0, 2 * np.pi]})
    known = model.with_params(**CHAIN, y_loc=[-2 * np.pi, 0], y_concentration=[1, 3])
    assert not known.problem.labels.classes.any()
    with pytest.raises(ppl.DataError, match="disagrees"):
        model.with_params(**CHAIN, y_loc=[np.pi, 0], y_concentration=[1, 3])


class WrappedCauchy(dist.Distribution):
    arg_constraints = {"loc": dist.constraints.real, "rho": dist.constraints.unit_interval}  # noqa: RUF012
    support = dist.constraints.circular

    def __init__(self, loc, rho, *, validate_args=None):
        self.loc, self.rho = loc, rho
        super().__init__(np.broadcast_shapes(np.shape(loc), np.shape(rho)), validate_args=False)

    def log_prob(self, value):
        spread = 1 + self.rho**2 - 2 * self.rho * jnp.cos(value - self.loc)
        return jnp.log((1 - self.rho**2) / (2 * np.pi * spread))


@SLOW
def test_a_class_of_angles_is_circular():
    y = two_states()
    assert ppl.HMM(2, dist.VonMises).fit(y).params.equals(MODEL.fit(y).params)
    y = circular.wrap(stats.wrapcauchy(0.7).rvs(1000, random_state=0) + np.pi)
    fit = ppl.HMM(1, WrappedCauchy).fit(y)
    assert apart(fit.params["y_loc"], np.pi) < 0.05
    assert fit.params["y_rho"].item() == pytest.approx(0.7, abs=0.03)


@SLOW
@pytest.mark.parametrize(
    ("formula", "method"),
    [
        ("x + g", "em"),
        ("x + g", "nuts"),
        ("0 + g + x", "em"),
        ("x + g + (1 | id)", "map"),
        ("x + g + (1 | id)", "svi"),
    ],
)
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_a_formula_for_the_direction_rotates_with_the_data(formula, method):
    rng, n = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {"x": 2000 + rng.normal(size=n), "g": rng.choice(["a", "b"], n), "id": np.arange(n) // 50}
    )
    loc = np.pi + 0.3 * (frame["x"] - 2000) + 3.1 * (frame["g"] == "b")
    loc += rng.normal(0, 0.3, 12)[frame["id"]] * ("id" in formula)
    y = rng.vonmises(loc, 6)
    model = ppl.HMM(1, ppl.Emission("von_mises", loc=formula), sequence="id")
    fits = [model.fit(frame.assign(y=circular.wrap(y + by)), method) for by in (0, 2)]
    truth = stats.vonmises(6).logpdf(y - loc).sum()
    for fit in fits:
        assert fit.converged and len(fit.report.mode_scores) == 1
        assert fit.score() == pytest.approx(truth, abs=12)
        slope = fit.params["y_loc_coef"].sel(y_loc_term="x").item()
        assert slope == pytest.approx(0.3, abs=0.05)
    assert fits[0].score() == pytest.approx(fits[1].score(), abs=0.1)
    np.testing.assert_allclose(*(fit.summary()["sd"] for fit in fits), rtol=0.15)


@SLOW
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_minibatches_see_the_same_circle():
    y = list(two_states().reshape(10, -1))
    whole, batched = (MODEL.fit(y, "svi", batch_size=size) for size in (None, 5))
    assert apart(whole.params["y_loc"], batched.params["y_loc"]).max() < 0.02


@SLOW
@pytest.mark.ci
def test_ranks_of_angles_are_uniform():
    model = ppl.HMM(1, "von_mises", fixed={"y_concentration": 0.7})
    assert ppl.calibrate(model, np.linspace(-3, 3, 8), replicates=100, draws=200).passed


@SLOW
@pytest.mark.parametrize("method", ["map", "svi", "nuts"])
def test_a_circular_site_of_a_program_has_no_cut(method):
    def program(y):
        with numpyro.plate("group", 2):
            direction = numpyro.sample("direction", dist.VonMises(3.0, 0.5))
        numpyro.sample("y", dist.VonMises(direction, 2.0), obs=y)

    y = np.random.default_rng(0).vonmises([np.pi, -np.pi], 2, (8, 2))
    resultant = 2 * np.exp(1j * y).sum(0) + 0.5 * np.exp(3j)
    fit = ppl.infer(program, y, method=method)
    assert fit.trustworthy and len(fit.report.mode_scores) == 1
    assert apart(fit.params["direction"], np.angle(resultant)).max() < 0.02
    np.testing.assert_allclose(fit.summary()["sd"], np.abs(resultant) ** -0.5, rtol=0.1)


@SLOW
def test_the_turning_angles_of_elk(shared):
    elk = shared.data("elk.csv")
    elk["step"] = elk["step"].where(elk["step"] > 0)
    model = ppl.HMM(2, {"step": "gamma", "angle": "von_mises"}, sequence="elk", order="t")
    point, posterior = model.fit(elk), model.fit(elk, "nuts")
    assert len(point.report.mode_scores) == 1 and posterior.trustworthy
    means = stats.circmean(posterior.draws["angle_loc"], axis=(0, 1))
    assert apart(posterior.params["angle_loc"], means).max() < 1e-9
    assert apart(means, point.params["angle_loc"]).max() < 0.3
