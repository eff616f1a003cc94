"""Inputs that have broken other tools."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import ppl_models as ppl

PANEL, TRUTH, _ = ppl.datasets.simulate_panel(12, 40)
MODEL = TRUTH.model
ENGINES = ["em", "map", *(pytest.param(name, marks=pytest.mark.slow) for name in ("svi", "nuts"))]


@pytest.fixture(scope="module")
def clean():
    return MODEL.fit(PANEL)


def assert_fits(fit):
    assert all(np.isfinite(value).all() for value in fit.values.values())
    for name in fit.values.keys() & {"initial", "transition", "y_probs"}:
        np.testing.assert_allclose(fit.values[name].sum(-1), 1)
    assert fit.method not in ("em", "map") or (np.diff(fit.history) >= 0).all()


def assert_same(fit, other, tolerance=1e-9):
    for ours, theirs in zip(fit.params.values(), other.params.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from(["text", "duplicated", "multi", "keys"]))
def test_row_order_and_index_change_nothing(clean, seed, index):
    order = np.random.default_rng(seed).permutation(len(PANEL))
    frame = PANEL.iloc[order]
    frame = {
        "text": frame.rename(index=lambda i: f"row {i}"),
        "duplicated": frame.rename(index=lambda i: i % 3),
        "multi": frame.set_index(["subject", "trial"], drop=False).rename_axis([None, None]),
        "keys": frame.set_index(["subject", "trial"]),
    }[index]
    before = frame.copy()
    fit = MODEL.fit(frame)
    assert_same(fit, clean, 0)
    assert fit.decode(frame).index.equals(frame.index)
    assert fit.decode(frame).tolist() == clean.decode().iloc[order].tolist()
    np.testing.assert_array_equal(
        fit.state_probabilities(frame), clean.state_probabilities().iloc[order]
    )
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame.convert_dtypes,
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype(dict.fromkeys(["subject", "trial", "rt", "answer"], "category")),
        lambda frame: frame.astype({"rt": "float32", "reward": "float32", "trial": "uint8"}),
        lambda frame: frame.assign(answer=frame["answer"] == "wrong"),
        lambda frame: frame.assign(trial=frame["trial"].astype(str)),
        lambda frame: frame.assign(trial=pd.to_datetime(frame["trial"], unit="D")),
        lambda frame: frame.assign(trial=pd.to_datetime(frame["trial"], unit="D").dt.date),
        lambda frame: frame.assign(trial=pd.to_datetime(frame["trial"], unit="D").astype(str)),
    ],
)
def test_other_dtypes_give_the_same_fit_and_can_be_saved(clean, convert, tmp_path):
    frame = convert(PANEL).sample(frac=1, random_state=0)
    fit = MODEL.fit(frame)
    assert_same(fit, clean, 1e-4)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_series_equal(ppl.load(tmp_path / "fit.nc").decode(), fit.decode(frame))


@pytest.mark.slow
@pytest.mark.ci
def test_awkward_column_names(clean, tmp_path):
    names = {"rt": "durée ms/log", "reward": "the récompense", "answer": "draw"}
    model = ppl.HMM(
        2,
        {names["rt"]: "normal", "draw": "categorical"},
        transition="`the récompense`",
        sequence="subject",
        order="trial",
    )
    fit = model.fit(PANEL.rename(columns=names))
    assert_same(fit, clean)
    assert "durée ms/log_loc[0]" in fit.summary().index
    assert set(fit.posterior_predictive()["observed_data"]) == {"durée ms_per_log", "draw_"}
    fit.save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").params.identical(fit.params)


@pytest.mark.parametrize("method", ENGINES)
@pytest.mark.parametrize(("times", "plus"), [(1000, 0), (1, 1e9)])
def test_units_change_only_the_units(method, times, plus):
    plain = MODEL.fit(PANEL, method)
    fit = MODEL.fit(
        PANEL.assign(rt=PANEL["rt"] * times + plus, reward=PANEL["reward"] * times + plus), method
    )
    tolerance = 1e-3 if method in ("em", "map") else 0.1
    assert fit.converged
    assert (fit.decode(draws=50) == plain.decode(draws=50)).mean() > 0.995
    np.testing.assert_allclose(
        (fit.values["rt_loc"] - plus) / times, plain.values["rt_loc"], atol=tolerance / 10
    )
    np.testing.assert_allclose(
        fit.values["transition_coef"][:, 1] * times,
        plain.values["transition_coef"][:, 1],
        atol=tolerance,
    )


def spoil(column, value, row=7):
    frame = PANEL.astype({column: object})
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (spoil("rt", "1,5"), r"'rt' must hold numbers.* row 7 \('1,5'\)"),
        (spoil("reward", "1,5"), r"'reward' must hold numbers.* row 7"),
        (
            PANEL.assign(reward=PANEL["reward"].astype(str).str.replace(".", ",")),
            r"'reward' must hold numbers.* row 0.*C\(reward\)",
        ),
        (spoil("rt", np.inf), "'rt' is infinite at row 7"),
        (spoil("reward", -np.inf), "'reward' is infinite at row 7"),
        (spoil("reward", np.nan), "'reward' is missing at row 7"),
        (spoil("subject", None), "'subject' is missing at row 7"),
        (spoil("trial", 6), "'trial' repeats a value within sequence 0 at row 7"),
        (
            PANEL.assign(trial="t" + PANEL["trial"].astype(str)),
            "'trial' is text with no clear order",
        ),
        (
            PANEL.assign(rt=np.nan, answer=pd.Categorical([None] * len(PANEL), ["a"])),
            "Every observation is missing",
        ),
        (PANEL.head(0), "no rows"),
        (
            PANEL.rename(columns={"reward": "Rewards"}),
            "Unknown column 'reward'. Did you mean 'Rewards'",
        ),
    ],
)
def test_bad_data_is_refused_by_column_and_row(frame, message):
    with pytest.raises(ppl.DataError, match=message):
        MODEL.fit(frame)


def test_a_last_row_needs_no_covariate(clean):
    assert_same(
        MODEL.fit(PANEL.assign(reward=PANEL["reward"].where(PANEL["trial"] < 39))), clean, 0
    )


def test_an_initial_covariate_must_be_constant():
    with pytest.raises(ppl.DataError, match="'reward' changes within sequence 0"):
        ppl.HMM(2, {"rt": "normal"}, initial="reward", sequence="subject").fit(PANEL)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("formula", ["site", "C(code)"])
def test_unseen_symbols_and_levels_are_named(formula):
    frame = PANEL.assign(
        site=np.where(PANEL["subject"] < 6, "north", "south"), code=PANEL["subject"] // 6
    )
    fit = ppl.HMM(2, MODEL.emissions, transition=formula, sequence="subject").fit(frame)
    with pytest.raises(ppl.DataError, match=r"not seen at row 0 \(('west'|7)\)"):
        fit.score(frame.assign(site="west", code=7))
    with pytest.raises(ppl.DataError, match=r"not seen at row 0 \('maybe'\)"):
        fit.decode(frame.assign(answer="maybe"))
    np.testing.assert_array_equal(
        fit.transition_matrix(frame.tail(1))[0], fit.transition_matrix(frame)[-1]
    )


def test_symbols_keep_their_case_and_may_be_declared():
    fit = ppl.HMM(2, "categorical").fit(
        pd.Series(pd.Categorical(list("aAaaAAAa"), ["a", "A", "never"]))
    )
    assert fit.params["y_symbol"].values.tolist() == ["A", "a", "never"]
    assert -10 < fit.score(["never"]) < 0


def test_seeds_differ_in_their_starts_and_agree_on_labels(clean):
    other = MODEL.fit(PANEL, seed=1)
    assert_same(other, clean, 1e-3)
    assert other.report.climbs[0][0] != clean.report.climbs[0][0]


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("method", ENGINES)
@pytest.mark.parametrize(
    ("family", "y"),
    [("categorical", [5, 5, 5, 5, 4]), ("normal", [0, 0, 0, 0, 1.2, 3.1]), ("normal", [2.0] * 5)],
)
def test_tiny_degenerate_data_fits(family, y, method):
    assert_fits(ppl.HMM(3, family).fit(y, method, **({"draws": 100} if method == "nuts" else {})))


@pytest.mark.slow
@pytest.mark.ci
def test_more_states_than_the_data_supports_are_named():
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(2, size=60), 10) * 6 + rng.normal(size=600)
    findings = [
        finding
        for finding in ppl.HMM(3, "normal").fit(y).diagnose()
        if finding.code in ("empty", "duplicate")
    ]
    assert findings
    assert all("Fit fewer states" in finding.remedy for finding in findings)
    assert ppl.HMM(2, "normal").fit(y).diagnose().codes == []
    far = {"y_loc": [0, 6, 1e3], "y_scale": [1, 1, 1]}
    assert "State 2 is empty" in str(ppl.HMM(3, "normal", fixed=far).fit(y).diagnose())


def test_short_and_wholly_missing_sequences():
    data = [[0.1], [3.0, np.nan], [np.nan] * 3, [0.2, 2.9, 3.1, np.nan, 0.0]]
    fit = ppl.HMM(2, "normal").fit(data)
    assert_fits(fit)
    assert (len(fit.decode(data)), fit.n_observations) == (11, 6)
    assert fit.score(data) == pytest.approx(sum(fit.score([sequence]) for sequence in data))
    assert fit.score([data[2]]) == pytest.approx(0, abs=1e-14)
    assert np.isfinite(fit.summary()["sd"]).all()


def test_every_container_is_read_alike_and_simulated_in_kind():
    y, fit = np.arange(6.0).reshape(2, 3), ppl.HMM(2, "normal").fit([0, 0.2, 4, 4.1])
    frames = [pd.DataFrame({"y": row}) for row in y]
    assert len({fit.score(data) for data in (y, y.tolist(), y[..., None], list(y), frames)}) == 1
    assert (
        len(
            {
                fit.score(data)
                for data in (y[0], y[0][:, None], pd.Series(y[0]), frames[0], (0, 1, 2))
            }
        )
        == 1
    )
    assert fit.simulate(y).shape == (2, 3)
    assert [len(part) for part in fit.simulate([[0], [0, 0]])] == [1, 2]
    assert not np.array_equal(fit.simulate(y), fit.simulate(y, seed=1))


@pytest.mark.slow
@pytest.mark.ci
def test_impossible_data_scores_minus_infinity_and_decoding_says_where():
    fit = ppl.HMM(2, "categorical").with_params(
        initial=[1, 0], transition=[[0.5, 0.5], [0, 1]], y_probs=np.eye(2)
    )
    data = [[0, 1], [0, 1, 0, 1]]
    assert fit.score(data) == -np.inf
    assert fit.score_sequences(data).tolist() == [pytest.approx(np.log(0.5)), -np.inf]
    for call in (fit.decode, fit.state_probabilities):
        with pytest.raises(ppl.DataError, match=r"step 2 .* of sequence 1"):
            call(data)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("priors", ["weak", "flat"])
@pytest.mark.parametrize("separating", [False, True])
def test_constant_and_separating_covariates(priors, separating):
    ahead = ppl.datasets.simulate_panel(12, 40).states.shift(-1) == "thinking"
    frame = PANEL.assign(reward=ahead if separating else 0.1)
    fit = ppl.HMM(2, MODEL.emissions, transition="reward", sequence="subject", priors=priors).fit(
        frame
    )
    assert_fits(fit)
    assert fit.converged
    errors = fit.summary()["sd"]
    assert errors.filter(like="reward").isna().all() == (priors == "flat")
    assert errors.filter(like="rt_").notna().all()


def test_states_that_differ_only_in_scale_align():
    truth = ppl.HMM(2, "normal").with_params(
        initial=[0.5, 0.5], transition=[[0.95, 0.05], [0.05, 0.95]], y_loc=[0, 0], y_scale=[1, 3]
    )
    fit = truth.model.fit(truth.simulate(length=800), "nuts")
    assert fit.summary()["r_hat"].max() < 1.01
    np.testing.assert_allclose(np.sort(fit.params["y_scale"]), [1, 3], rtol=0.15)


def test_narrow_states_far_apart_keep_their_scale():
    y = np.repeat([0, 1e4] * 5, 50) + np.random.default_rng(0).normal(size=500)
    np.testing.assert_allclose(ppl.HMM(2, "normal").fit(y).params["y_scale"], 1, rtol=0.1)


@pytest.mark.slow
@pytest.mark.ci
def test_many_lengths_share_a_few_compilations(compilations):
    y, model = np.tile(PANEL["rt"], 10), ppl.HMM(2, "normal")
    for length in np.linspace(50, 4000, 100).astype(int):
        model.fit(y[:length], n_starts=1).decode()
    assert len(compilations) <= 4


def test_sizes_past_the_limits_are_refused_at_once():
    with pytest.raises(ppl.DataError, match="limit of 256"):
        ppl.HMM(10_000, "normal", transition="x")
    with pytest.raises(ppl.DataError, match="limit is 100,000,000"):
        ppl.HMM(256, {"rt": "normal"}, transition="poly(trial, 9)").fit(PANEL)


def test_labels_are_shown_as_typed():
    model = ppl.HMM(["<script>", "$a_b$"], MODEL.emissions, transition="reward", sequence="subject")
    fit = model.fit(PANEL)
    for page in (model._repr_html_(), fit._repr_html_()):
        assert "&lt;script&gt;" in page
        assert "<script>" not in page
        assert "$a_b$" not in page
    ax = fit.plot_states(ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().texts] == ["<script>", r"\$a_b\$"]
