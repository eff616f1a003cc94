"""What cross-validation leaves out of a hidden Markov model, and how it describes the data."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl_models as ppl
from ppl_models.execution.mapping import one_draw, pooled
from ppl_models.inference import engines
from ppl_models.results.loo import _refitted

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(40, 3)).cumsum(0), columns=["y", "z", "x"])
INITIAL, MOVES = np.array([0.5, 0.5]), np.array([[0.9, 0.1], [0.2, 0.8]])
COEF, SCALE = np.array([[0.0, 0.9], [1.0, 0.2]]), np.array([0.7, 2.0])


def regressed(formula, n_states=1, **options):
    return ppl.HMM(n_states, {"y": ppl.Emission("normal", loc=formula), "z": "normal"}, **options)


def autoregression(n_states, formula="lag(y)"):
    return ppl.HMM(n_states, {"y": ppl.Emission("normal", loc=formula)})


def filtered(y, hidden=()):
    """Each row's log density and mean given the earlier rows, of which the first has no lag."""
    chances, scores, means = INITIAL, [], []
    for t in range(1, len(y)):
        chances, loc = chances @ MOVES, COEF @ [1, y[t - 1]]
        joint = chances * (1 if t in hidden else stats.norm(loc, SCALE).pdf(y[t]))
        scores.append(np.log(joint.sum()))
        means.append(chances @ loc)
        chances = joint / joint.sum()
    return np.array(scores), np.array(means)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (regressed("lag(y, 2)"), True),
        (regressed("lag(z)"), True),
        (regressed("x", 2, transition="z"), True),
        (regressed("lag(x) + z", 2, transition="x"), False),
    ],
)
def test_a_step_is_scored_ahead_only_if_later_rows_read_it(model, expected):
    assert model.feeds_forward == expected
    assert model.problem(FRAME, "em", {}).checks("step").unit == (
        "step_ahead" if expected else "step"
    )


def test_scores_replicates_and_refit_weights_one_step_ahead():
    fit = autoregression(2).with_params(
        FRAME, initial=INITIAL, transition=MOVES, y_loc_coef=COEF, y_scale=SCALE
    )
    checks, draw, y = fit.problem.checks(), one_draw(fit.values), FRAME["y"].to_numpy()
    scores, means = filtered(y)
    assert checks.units["y"].coords["step_ahead"].tolist() == list(range(1, 40))
    np.testing.assert_allclose(next(checks.pointwise(draw))["y"][0], scores)

    units = np.array([4, 20])
    expected = np.delete(scores, units).sum() - filtered(y, units + 1)[0].sum()
    np.testing.assert_allclose(
        checks.refit_log_weights(units, checks.without(units), draw), [expected]
    )
    draws = {name: np.repeat(value, 2000, 0) for name, value in draw.items()}
    drawn = checks.replicate_units(draws, np.arange(2000))["y"]
    assert (np.abs(drawn.mean(0) - means) < 4 * drawn.std(0) / 2000**0.5).all()


@pytest.mark.slow
def test_an_autoregression_matches_the_closed_form(shared):
    """With weak priors, a regression without one row predicts it by a Student's t."""
    y = shared.data("fedfunds.csv")["fedfunds"].to_numpy()
    design, exact = np.column_stack([np.ones(len(y) - 1), y[:-1]]), []
    for t in range(len(design)):
        x, others = np.delete(design, t, 0), np.delete(y[1:], t)
        coef, (squares,), *_ = np.linalg.lstsq(x, others)
        freedom = len(x) - 2
        variance = squares / freedom * (1 + design[t] @ np.linalg.solve(x.T @ x, design[t]))
        exact.append(stats.t(freedom, design[t] @ coef, variance**0.5).logpdf(y[t + 1]))
    fit = autoregression(1).fit(pd.DataFrame({"y": y}), method="nuts")
    result = fit.loo()
    assert result.kind == "step_ahead" and "elpd_step_ahead" in str(result)
    assert result.elpd_i.dims == fit.idata.log_likelihood["y"].dims[2:] == ("step_ahead",)
    assert result.elpd == pytest.approx(sum(exact), abs=1)
    assert np.median(np.abs(result.elpd_i - exact)) < 0.005
    checks, worst = fit.problem.checks(), np.argmin(exact, keepdims=True)
    held_out = checks.without(worst)
    draws = pooled(engines.run(held_out, "nuts", 0, False)[1])
    assert _refitted(checks, worst, held_out, draws)[0] == pytest.approx(min(exact), abs=1.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_fits_are_compared_by_one_quantity():
    fits = {formula: autoregression(2, formula).fit(FRAME) for formula in ("lag(x)", "lag(y)")}
    table = ppl.compare(fits, "elpd")
    for name, fit in fits.items():
        assert table.loc[name, "elpd"] == pytest.approx(fit.loo(unit="step_ahead").elpd)
    with pytest.raises(ValueError, match="incompatible"):
        az.compare({name: fit.loo() for name, fit in fits.items()})
    with pytest.warns(ppl.FitWarning, match="earlier rows only"):
        ordinary = fits["lag(y)"].residuals(kind="ordinary")
    pd.testing.assert_frame_equal(ordinary, fits["lag(y)"].residuals())


@pytest.mark.slow
def test_a_sequence_is_left_out_with_its_random_intercept():
    """A subject that is left out is a new one, so its rows are jointly normal around the mean."""
    subject = np.arange(12).repeat(20)
    y = np.random.default_rng(1).normal(np.linspace(-3, 3, 12)[subject], 0.5)
    model = ppl.HMM(1, {"y": ppl.Emission("normal", loc="(1 | id)")}, sequence="id")
    fit = model.fit(pd.DataFrame({"id": subject, "y": y}))
    result = fit.loo(folds=12)
    scale, sd = (float(fit.params[name].squeeze()) for name in ("y_scale", "y_loc_sd"))
    new = stats.multivariate_normal(np.full(20, y.mean()), scale**2 * np.eye(20) + sd**2)
    assert result.elpd == pytest.approx(new.logpdf(y.reshape(12, 20)).sum(), abs=7)


def test_sequences_without_weight_are_no_units():
    frame = FRAME.assign(id=np.arange(40) // 10, w=np.repeat([1, 0, 2, 1], 10))
    bound = ppl.HMM(2, {"y": "normal"}, sequence="id", weights="w").problem(frame, "em", {})
    assert bound.checks("sequence").units["y_mean"].coords["sequence"].tolist() == [0, 2, 3]
    assert len(bound.checks("step").units["y"].values) == 30


def test_a_sequence_of_angles_is_described_by_its_circular_mean():
    angles = np.array([[3.0, -3.1, 2.9], [0.2, np.nan, -0.5]])
    frame = pd.DataFrame({"id": np.repeat([0, 1], 3), "a": angles.ravel()})
    bound = ppl.HMM(2, {"a": "von_mises"}, sequence="id").problem(frame, "em", {})
    expected = stats.circmean(angles, np.pi, -np.pi, axis=1, nan_policy="omit")
    np.testing.assert_allclose(bound.checks("sequence").units["a_mean"].values, expected)


def test_columns_whose_names_are_alike_keep_their_own_variables():
    frame = FRAME[["y", "z"]].set_axis([1, "1"], axis=1)
    for model in (ppl.HMM(2, {1: "normal", "1": "student_t"}), ppl.GaussianMixture(2)):
        rows = model.problem(frame, "em", {}).checks().rows
        np.testing.assert_array_equal([rows["1_"].values, rows["1"].values], frame.T)
