"""Every emission family, and formulas on their arguments."""

from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hmmlearn import hmm
from numpyro.contrib.funsor import enum, log_density
from scipy import stats

import ppl_models as ppl
from ppl_models.execution.mapping import one_draw
from ppl_models.observations.table import FAMILIES
from tests.hmm import oracle

CHAIN = {"initial": [0.5, 0.5], "transition": [[0.95, 0.05], [0.1, 0.9]]}
PAIR = ("a", "b")
CUTPOINTS = [-1.5, 0.5, 1]
COVARIANCES = np.array([[[1, 0.6], [0.6, 1]], [[1, -0.5], [-0.5, 2]]])

# name: (emission, true arguments, SciPy's form of one state)
CASES = {
    "normal": ("normal", {"loc": [1, 2.5], "scale": [0.6, 1.2]}, stats.norm),
    "categorical": (
        "categorical",
        {"probs": [[0.6, 0.3, 0.1], [0.15, 0.25, 0.6]]},
        lambda probs: stats.rv_discrete(values=(range(3), probs)),
    ),
    "bernoulli": ("bernoulli", {"probs": [0.2, 0.8]}, lambda probs: stats.bernoulli(probs)),
    "binomial": (
        ppl.Emission("binomial", total_count=6),
        {"probs": [0.3, 0.55]},
        lambda probs: stats.binom(6, probs),
    ),
    "multinomial": (
        ppl.Emission("multinomial", total_count=6),
        {"probs": [[0.3, 0.7], [0.55, 0.45]]},
        lambda probs: stats.multinomial(6, probs),
    ),
    "poisson": ("poisson", {"rate": [2, 4.5]}, lambda rate: stats.poisson(rate)),
    "negative_binomial": (
        "negative_binomial",
        {"mean": [2, 9], "concentration": [2, 3]},
        lambda mean, concentration: stats.nbinom(
            concentration, concentration / (concentration + mean)
        ),
    ),
    "exponential": ("exponential", {"rate": [0.5, 3]}, lambda rate: stats.expon(scale=1 / rate)),
    "gamma": (
        "gamma",
        {"concentration": [2, 6], "rate": [2, 2.5]},
        lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
    ),
    "beta": (
        "beta",
        {"concentration1": [2, 6], "concentration0": [4, 3]},
        lambda concentration1, concentration0: stats.beta(concentration1, concentration0),
    ),
    "log_normal": (
        "log_normal",
        {"loc": [1, 2.5], "scale": [0.6, 1.2]},
        lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
    ),
    "student_t": (
        "student_t",
        {"loc": [2, 5], "scale": [1, 1.5], "df": [2.5, 3]},
        lambda loc, scale, df: stats.t(df, loc, scale),
    ),
    "von_mises": (
        "von_mises",
        {"loc": [1.5, 3.1], "concentration": [2, 4]},
        lambda loc, concentration: stats.vonmises(concentration, loc),
    ),
    "multivariate_normal": (
        "multivariate_normal",
        {"loc": [[2, 3], [3, 4]], "covariance_matrix": COVARIANCES},
        lambda loc, covariance_matrix: stats.multivariate_normal(loc, covariance_matrix),
    ),
    "weibull": (
        "weibull",
        {"scale": [1, 3], "concentration": [1.2, 3]},
        lambda scale, concentration: stats.weibull_min(concentration, scale=scale),
    ),
    "beta_binomial": (
        ppl.Emission("beta_binomial", total_count=20),
        {"concentration1": [2, 6], "concentration0": [4, 3]},
        lambda concentration1, concentration0: stats.betabinom(20, concentration1, concentration0),
    ),
    "wrapped_cauchy": (
        "wrapped_cauchy",
        {"loc": [1.5, 3.1], "concentration": [0.6, 0.8]},
        lambda loc, concentration: SimpleNamespace(
            logpdf=lambda y: stats.wrapcauchy(concentration).logpdf((y - loc) % (2 * np.pi))
        ),
    ),
    "ordered_logistic": (
        "ordered_logistic",
        {"predictor": [-1, 1.5]},
        lambda predictor: stats.rv_discrete(
            values=(range(4), np.diff([0, *stats.logistic(predictor).cdf(CUTPOINTS), 1]))
        ),
    ),
    "multivariate_student_t": (
        "multivariate_student_t",
        {"loc": [[2, 3], [3, 4]], "scale_matrix": COVARIANCES, "df": [3, 5]},
        lambda loc, scale_matrix, df: stats.multivariate_t(loc, scale_matrix, df),
    ),
    "gamma by moments": (
        ppl.Emission("gamma", shared="sd"),
        {"mean": [1, 3], "sd": [0.8, 0.8]},
        lambda mean, sd: stats.gamma((mean / sd) ** 2, scale=sd**2 / mean),
    ),
    "zeros and counts": (
        ppl.Emission("poisson", zero_inflated=True),
        {"rate": [2, 7], "gate": [0.4, 0.15]},
        lambda rate, gate: SimpleNamespace(
            logpmf=lambda y: np.log(gate * (y == 0) + (1 - gate) * stats.poisson(rate).pmf(y))
        ),
    ),
    "zeros and amounts": (
        ppl.Emission("log_normal", zero_inflated=True),
        {"loc": [1, 2.5], "scale": [0.6, 1.2], "gate": [0.4, 0.15]},
        lambda loc, scale, gate: SimpleNamespace(
            logpdf=lambda y: np.log(
                gate * (y == 0) + (1 - gate) * stats.lognorm(scale, scale=np.exp(loc)).pdf(y)
            )
        ),
    ),
    "components": (
        ppl.Emission("normal", components=2),
        {
            "loc": [[1, 5], [3, 8]],
            "scale": [[0.5, 1], [0.6, 1]],
            "weights": [[0.4, 0.6], [0.7, 0.3]],
        },
        lambda loc, scale, weights: SimpleNamespace(
            logpdf=lambda y: np.log(stats.norm(loc, scale).pdf(y[:, None]) @ weights)
        ),
    ),
    "own": (dist.Laplace, {"loc": [2, 4], "scale": [0.7, 1.5]}, stats.laplace),
}


def known(name):
    emission, arguments, _ = CASES[name]
    key, stem = (PAIR, "a_b") if name.startswith("multi") else ("y", "y")
    common = {"y_cutpoints": CUTPOINTS} if name == "ordered_logistic" else {}
    return ppl.HMM(2, {key: emission}).with_params(
        **CHAIN, **common, **{f"{stem}_{argument}": value for argument, value in arguments.items()}
    )


def test_every_family_has_a_case():
    assert set(CASES) >= {*FAMILIES, "own"}


QUICK = ("normal", "poisson", "multivariate_normal", "own")


def cases(names, quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(CASES))
def test_a_family_scores_like_scipy_and_recovers_its_parameters(name, tmp_path):
    truth, (_, arguments, reference) = known(name), CASES[name]
    data = truth.simulate(length=16_000).astype(float)
    data.iloc[2] = np.nan
    members = [
        reference(**{argument: np.array(value[k]) for argument, value in arguments.items()})
        for k in range(2)
    ]
    y = data.dropna().to_numpy().squeeze()
    densities = np.insert(
        np.column_stack(
            [
                (member.logpmf if truth.model.channels[0].family.is_discrete else member.logpdf)(y)
                for member in members
            ]
        ),
        2,
        0,
        0,
    )
    fit = truth.model.fit(data, n_starts=3)
    assert truth.score(data) == pytest.approx(
        oracle.forward(*map(oracle.log, CHAIN.values()), densities), rel=1e-9
    )

    def error(values):
        aligned, _ = fit.problem.labels.align(one_draw(values), truth.values)
        return max(
            np.abs(aligned[key][0] / value - 1).max()
            for key, value in truth.values.items()
            if key != "initial"
        )

    assert error(fit.values) < 0.2 < error(next(fit.problem.starts(np.random.default_rng(0), 1)))
    assert all((np.diff(climb) >= 0).all() for climb in fit.report.climbs)
    for _, residuals in truth.residuals(data).dropna().items():
        assert stats.kstest(residuals, "norm").pvalue > 1e-3
    fit.save(tmp_path / "fit.nc")
    assert repr(ppl.load(tmp_path / "fit.nc")) == repr(fit)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_family_works_under_every_engine(name):
    truth = known(name)
    frame = truth.simulate(length=1000).astype(float)
    frame.iloc[5] = np.nan
    data = [frame.iloc[:700], frame.iloc[700:701], frame.iloc[701:]]
    point = truth.model.fit(data, n_starts=3)
    # Laplace's density has a kink at every observation, where Newton steps can stop short.
    assert truth.model.fit(data, "map", init=point).history[-1] == pytest.approx(
        point.history[-1], abs=0.05 if name == "own" else 1e-4
    )
    for method, options in (("svi", {}), ("nuts", {"chains": 2, "draws": 200})):
        summary = truth.model.fit(data, method, init=point, **options).summary()
        assert ((summary["mean"] - point.summary()["estimate"]).abs() < summary["sd"]).all()


@pytest.mark.parametrize(
    "name",
    cases(["normal", "categorical", "poisson", "multinomial", "multivariate_normal"], ["poisson"]),
)
def test_families_that_hmmlearn_has_reach_its_best_likelihood(name):
    truth = known(name)
    data = truth.simulate(length=4100)
    make = {
        "categorical": hmm.CategoricalHMM,
        "poisson": hmm.PoissonHMM,
        "multinomial": lambda *args, **options: hmm.MultinomialHMM(*args, n_trials=6, **options),
    }.get(name, lambda *args, **options: hmm.GaussianHMM(*args, covariance_type="full", **options))
    theirs = max(
        make(2, n_iter=200, tol=1e-5, random_state=seed, implementation="scaling")
        .fit(data.to_numpy())
        .score(data.to_numpy())
        for seed in range(3)
    )
    assert (
        ppl.HMM(2, truth.model.emissions, priors="flat").fit(data).log_likelihood >= theirs - 1e-4
    )


def test_missing_cells_of_a_multivariate_normal_are_integrated_out():
    frame = pd.DataFrame({"a": [1.0, np.nan, 3, np.nan], "b": [2.0, 5, np.nan, np.nan]})
    loc = np.array(CASES["multivariate_normal"][1]["loc"])
    densities = [
        [
            stats.multivariate_normal(loc[k, seen], COVARIANCES[k][np.ix_(seen, seen)]).logpdf(
                row[seen]
            )
            if seen.any()
            else 0
            for k in range(2)
        ]
        for row, seen in zip(frame.to_numpy(), frame.notna().to_numpy(), strict=True)
    ]
    assert known("multivariate_normal").score(frame) == pytest.approx(
        oracle.Paths(*map(oracle.log, CHAIN.values()), np.array(densities)).log_likelihood
    )


@pytest.mark.slow
@pytest.mark.ci
def test_switching_regressions_with_three_links(x64):
    rng = np.random.default_rng(0)
    emissions = {
        "y": ppl.Emission("normal", loc="x", scale="x"),
        "hits": ppl.Emission("binomial", probs="x", total_count="tries"),
        "word": ppl.Emission("categorical", probs="x"),
    }
    true = {
        "y_loc_coef": [[0, 2], [0.5, -2]],
        "y_scale_coef": [[0, 0.3], [-0.5, 0]],
        "hits_probs_coef": [[0, 1], [1, -0.5]],
        "word_probs_coef": [[[0, 0], [0.5, -0.5]], [[1, -1], [0, 0]]],
    }
    truth = ppl.HMM(2, emissions).with_params(**CHAIN, **true)
    data = truth.simulate(
        pd.DataFrame({"x": rng.normal(size=4000), "tries": rng.integers(1, 9, 4000)}), states=True
    )
    first = data[data["hidden_state"] == 0]
    assert np.polyfit(first["x"], first["y"], 1) == pytest.approx([2, 0], abs=0.1)
    fit = truth.model.fit(data, n_starts=6)
    for name, value in true.items():
        np.testing.assert_allclose(fit.params[name], value, atol=0.13)

    prepared = truth.model.prepare(data.head(30))
    densities = [
        jax.jit(lambda values: log_density(program, (prepared,), {}, values)[0])(truth.values)
        for program in (truth.model.program, enum(truth.model.enumerated_program, -2))
    ]
    np.testing.assert_allclose(*densities, atol=1e-9, rtol=0)


@pytest.mark.slow
@pytest.mark.ci
def test_a_switching_autoregression():
    model = ppl.HMM(2, ppl.Emission("normal", loc="lag(y) + lag(y, 2)"), sequence="id")
    coefficients = np.array([[0, 0.8, -0.3], [3, -0.4, 0.2]])
    truth = model.with_params(**CHAIN, y_loc_coef=coefficients, y_scale=[1, 0.5])
    data = truth.simulate(n_sequences=3, length=1300)
    np.testing.assert_allclose(
        model.fit(data, n_starts=6).params["y_loc_coef"], coefficients, atol=0.1
    )

    y = data["y"].to_numpy()[:7]
    means = np.column_stack([np.ones(5), y[1:-1], y[:-2]]) @ coefficients.T
    paths = oracle.Paths(
        *map(oracle.log, CHAIN.values()),
        np.vstack([np.zeros((2, 2)), stats.norm(means, [1, 0.5]).logpdf(y[2:, None])]),
    )
    assert truth.score(data.head(7)) == pytest.approx(paths.log_likelihood)
    moves = np.array(CHAIN["transition"])
    ahead = paths.smoothed[-1] @ moves
    first = coefficients @ [1, y[-1], y[-2]]
    second = sum(ahead[k] * moves[k] @ coefficients @ [1, first[k], y[-1]] for k in range(2))
    np.testing.assert_allclose(
        truth.forecast(data.head(7), 2)["y_mean"], [ahead @ first, second], atol=0.08
    )


@pytest.mark.parametrize(
    ("emissions", "y", "message"),
    [
        ("poisson", [1, 2.5], r"'y' must hold counts.* row 1 \(2.5\)"),
        ("gamma", [1, 0], "must hold positive numbers"),
        ("von_mises", [1, 90], "radians"),
        (ppl.Emission("binomial", total_count=3), [1, 4], "up to total_count"),
        ("binomial", [1], "needs its total_count"),
        ("multivariate_normal", [1], "a tuple of several columns"),
        (dist.Uniform, [1], "Cannot use Uniform"),
        (dist.Normal(), [1], "distribution class"),
        (ppl.Emission("normal", loc="I(lag(y) ** 2)"), [1, 2, 3], "a term by itself"),
        (ppl.Emission("normal", loc="y:(1 | id)"), [1], "added to the other terms"),
    ],
)
def test_what_a_family_cannot_take_is_refused(emissions, y, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(2, emissions).fit(y)
