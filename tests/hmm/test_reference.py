"""Published results, and other programs' results, on real data."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_models as ppl

KEYS = {"sequence": "sequence_id", "order": "sequence_order"}
DICE = pd.DataFrame([[1 / 6] * 6, [0.1] * 5 + [0.5]], columns=range(1, 7))
SWITCH = [[0.95, 0.05], [0.1, 0.9]]


def test_the_casino_path_and_likelihood(shared):
    casino = shared.data("casino.csv")
    fit = ppl.HMM(["F", "L"], {"roll": "categorical"}).with_params(
        initial=[0.5, 0.5], transition=SWITCH, roll_probs=DICE
    )
    assert fit.decode(casino).tolist() == casino["viterbi"].tolist()
    assert fit.score(casino) == pytest.approx(-516.9277122794, abs=1e-9)


def test_the_viterbi_port_takes_the_manual_page_s_log_matrices(shared):
    casino, names = shared.data("casino.csv"), ["F", "L"]
    matrices = (
        pd.DataFrame(SWITCH, names, names),
        DICE.set_axis(names).T,
        pd.DataFrame([0.5, 0.5], names),
    )
    result = ppl.ports.viterbi(casino["roll"], *map(np.log2, matrices), base=2)
    assert result.path.tolist() == casino["viterbi"].tolist()
    path, rolls = (result.path == "L").to_numpy(int), casino["roll"].to_numpy() - 1
    assert result.log_probability == pytest.approx(
        -1
        + np.log2(SWITCH)[path[:-1], path[1:]].sum()
        + np.log2(DICE.to_numpy())[path, rolls].sum()
    )
    np.testing.assert_allclose(result.prob_history.iloc[0], np.log2([0.5 / 6, 0.05]))
    assert [
        result.state_history.loc[t + 1, state] for t, state in enumerate(result.path[1:])
    ] == result.path[:-1].tolist()
    text = ppl.ports.viterbi(
        "".join(map(str, casino["roll"])), SWITCH, DICE.to_numpy(), [0.5, 0.5], names
    )
    assert text.log_probability == pytest.approx(result.log_probability * np.log(2))


def test_the_viterbi_port_does_not_guess_the_numbering_of_symbols():
    with pytest.raises(ppl.DataError, match="symbols="):
        ppl.ports.viterbi([1, 2, 5], SWITCH, DICE.to_numpy(), [0.5, 0.5])


@pytest.fixture(scope="module", params=["help_example", "biofam300"])
def gp3(shared, request):
    case = shared.reference("covariate_hmm")[request.param]
    frame = (
        pd.DataFrame(case["data"])
        if request.param == "help_example"
        else shared.data("biofam3c.csv.gz").query("sequence_id <= 300")
    )
    return case, frame


def port(case, frame, **options):
    return ppl.ports.fit_covariate_sequence_hmm(
        frame,
        case["n_states"],
        case["initial_covariates"],
        case["transition_covariates"],
        **options,
    )


@pytest.mark.slow
@pytest.mark.ci
def test_gp3sequences_results_at_its_fitted_parameters(gp3):
    case, frame = gp3

    def per_unit(kind):
        standardised = np.array(case["fitted"][f"{kind}_coefficients"])
        slopes = standardised[..., 1:, :] / np.array(case[f"{kind}_scale"])[:, None]
        return np.concatenate(
            [
                standardised[..., :1, :]
                - (np.array(case[f"{kind}_center"]) @ slopes)[..., None, :],
                slopes,
            ],
            -2,
        )

    formulas = {kind: " + ".join(case[f"{kind}_covariates"]) for kind in ("initial", "transition")}
    fit = ppl.HMM(case["n_states"], {"state": "categorical"}, **formulas, **KEYS).with_params(
        frame,
        initial_coef=per_unit("initial"),
        transition_coef=per_unit("transition"),
        state_probs=pd.DataFrame(case["fitted"]["emission_probs"], columns=case["symbols"]),
    )
    for name in ("log_likelihood", "aic", "bic", "n_parameters", "n_observations"):
        assert getattr(fit, name) == pytest.approx(case[name], abs=1e-8)
    np.testing.assert_allclose(
        fit.score_sequences().rename(str)[case["first_sequence_ids"]],
        case["sequence_log_likelihoods"],
        atol=1e-9,
    )
    first_five = frame.head(np.size(case["viterbi"]))
    np.testing.assert_array_equal(fit.decode(first_five), np.ravel(case["viterbi"]))
    np.testing.assert_array_equal(
        fit.decode(first_five, "posterior"), np.ravel(case["posterior_decoding"])
    )
    np.testing.assert_allclose(
        fit.state_probabilities(first_five), np.vstack(case["posterior_probs"]), atol=1e-9
    )
    predicted = case["predicted_transitions"]
    np.testing.assert_allclose(
        fit.transition_matrix(
            pd.DataFrame(predicted["covariate_rows"], columns=case["transition_covariates"])
        ),
        predicted["probs"],
        atol=1e-9,
    )


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.slow
@pytest.mark.ci
def test_the_port_follows_gp3sequences_from_its_start(gp3):
    case, frame = gp3
    result = port(
        case, frame, **case["start"], max_iter=100 if case["converged"] else 3, keep_posteriors=True
    )
    assert result.converged == case["converged"]
    assert result.log_likelihood == pytest.approx(case["log_likelihood"], abs=2e-3)
    assert len(result.log_likelihood_history) == result.iterations
    np.testing.assert_allclose(
        result.log_likelihood_history[:3], case["log_likelihood_history"][:3], rtol=1e-4
    )
    np.testing.assert_allclose(
        result.emission_probs[case["symbols"]], case["fitted"]["emission_probs"], atol=1e-3
    )
    for name in ("initial_center", "initial_scale", "transition_center", "transition_scale"):
        np.testing.assert_allclose(getattr(result, name), case[name], rtol=1e-12)
    assert (result.aic, result.bic) == pytest.approx((case["aic"], case["bic"]), abs=4e-3)
    assert result.optimizer_convergence == case["optimizer_convergence"]
    np.testing.assert_allclose(
        result.transition_coefficients["latent_1"],
        case["fitted"]["transition_coefficients"][0],
        atol=2e-3,
    )
    np.testing.assert_allclose(
        result.posteriors[result.sequence_ids[0]], case["posterior_probs"][0], atol=2e-3
    )
    assert (
        port(case, frame, emission_probs=case["start"]["emission_probs"]).log_likelihood
        >= case["log_likelihood"] - 2e-3
    )


@pytest.mark.slow
@pytest.mark.ci
def test_the_port_has_the_manual_page_s_training_fields(shared):
    case = shared.reference("covariate_hmm")["help_example"]
    frame = pd.DataFrame(case["data"])[::-1]
    with pytest.warns(ppl.FitWarning):
        result = port(case, frame, max_iter=3, inner_maxit=10, symbol_levels=["A", "B", "C"])
    assert (result.iterations, result.n_parameters, result.n_observations, result.posteriors) == (
        3,
        12,
        40,
        None,
    )
    assert (
        result.tolerance,
        result.pseudocount,
        result.ridge,
        result.seed,
        result.call["inner_maxit"],
    ) == (1e-6, 1e-6, 1e-6, 1, 10)
    assert (result.state_names, result.symbol_names) == (["latent_1", "latent_2"], ["A", "B", "C"])
    assert result.columns == {
        "sequence_id": "sequence_id",
        "order": "sequence_order",
        "state": "state",
    }
    assert result.training_observations["s3"].tolist() == [1, 2, 3, 2, 1]
    assert result.training_orders["s8"].tolist() == [1, 2, 3, 4, 5]
    assert result.training_data[".gp3_adv_original_row"].tolist() == list(range(40, 0, -1))
    np.testing.assert_allclose(result.training_initial_design.iloc[0], [1, -0.9354143], atol=1e-6)
    np.testing.assert_allclose(
        result.training_transition_design["s5"].iloc[-1], [1, 0.984251, 1.3205113], atol=1e-6
    )
    assert (result.initial_coefficients["latent_2"] == 0).all()
    assert result.sequence_log_likelihoods.sum() == pytest.approx(result.log_likelihood)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "emissions", "transition"),
    [
        ("rt", {"rt": "normal"}, None),
        ("rt_pacc", {"rt": "normal"}, "Pacc"),
        ("rt_corr_pacc", {"rt": "normal", "corr": "categorical"}, "Pacc"),
    ],
)
def test_depmixs4_s_optima_on_any_seed(shared, name, emissions, transition):
    expected, speed = (
        shared.reference("depmixs4_speed")["speed"]["three_series"][name],
        shared.data("speed.csv"),
    )
    model = ppl.HMM(2, emissions, transition=transition, priors="flat", **KEYS)
    for seed in range(10):
        fit = model.fit(speed, seed=seed)
        assert (fit.log_likelihood, fit.bic) == pytest.approx(
            (expected["log_likelihood"], expected["bic"]), abs=1e-4
        )
        np.testing.assert_allclose(
            fit.params["rt_loc"], sorted(expected["parameters"]["rt_mean"]), atol=1e-3
        )
    assert "boundary" in fit.diagnose().codes


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("start", "initial"), [("stationary", "stationary"), ("free_start", None)])
def test_earthquake_likelihoods(shared, start, initial):
    book = shared.reference("published")["Zucchini, MacDonald and Langrock (2016)"]
    for states, expected in book["earthquakes_poisson_log_likelihood"][start].items():
        model = ppl.HMM(int(states), {"n": "poisson"}, initial=initial, priors="flat")
        fit = model.fit(shared.data("earthquakes.csv"))
        assert fit.log_likelihood == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 40), marks=pytest.mark.slow)])
def test_biofam_beats_both_r_packages_on_any_seed(shared, seeds):
    frame = shared.data("biofam3c.csv.gz").query("sequence_id <= 300")
    model = ppl.HMM(
        3,
        {"state": "categorical"},
        initial="sex + birthyr",
        transition="sex + birthyr + age",
        priors="flat",
        **KEYS,
    )
    assert min(model.fit(frame, seed=seed).log_likelihood for seed in seeds) >= -3044.04


@pytest.mark.slow
@pytest.mark.ci
def test_nuts_matches_posteriordb(shared):
    reference = shared.reference("posteriordb")["posteriors"]["hmm_example"]["parameters"]
    model = ppl.HMM(
        2,
        "normal",
        priors={
            "y_loc": dist.Normal(np.array([3.0, 10.0]), 1),
            "transition": dist.Dirichlet(np.ones(2)),
        },
        fixed={"initial": [0.5, 0.5], "y_scale": 1},
    )
    summary = az.summary(model.fit(shared.data("hmm_example.csv"), "nuts").idata, round_to="none")
    for ours, theirs in {
        "y_loc[0]": "mu[1]",
        "y_loc[1]": "mu[2]",
        "transition[0, 0]": "theta1[1]",
        "transition[1, 0]": "theta2[1]",
    }.items():
        row, expected = summary.loc[ours], reference[theirs]
        error = expected["sd"] / np.sqrt(expected["ess_bulk"])
        assert abs(row["mean"] - expected["mean"]) < 3 * np.hypot(row["mcse_mean"], error)
        assert abs(row["sd"] - expected["sd"]) < 3 * np.hypot(row["mcse_sd"], error)


@pytest.mark.slow
def test_nuts_converges_on_mvad(shared):
    model = ppl.HMM(
        4, {"state": "categorical"}, initial="male + catholic", transition="male + month", **KEYS
    )
    fit = model.fit(shared.data("mvad.csv.gz"), "nuts")
    assert fit.summary()["r_hat"].max() < 1.01
    assert not fit.idata["sample_stats"]["diverging"].any()
