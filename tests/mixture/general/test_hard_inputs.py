"""Awkward data and models: the same fit as from clean data, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl
from tests.mixture.general import oracle

slow = pytest.mark.slow
LINE = {"y": ppl.Emission("normal", loc="x1")}


def classes(count, items, **options):
    return ppl.Mixture(count, dict.fromkeys(items, "categorical"), **options)


def answers(n_items=4, n_rows=400):
    return ppl.datasets.simulate_classes(n_rows, n_items, 2).data.drop(columns="age")


def assert_sound(fit):
    assert all(np.isfinite(value).all() for value in fit.values.values())
    assert (np.diff(fit.history) >= 0).all()
    assert "collapsed" not in fit.diagnose().codes


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ppl.Mixture(0, "normal"), "n_components must be"),
        (lambda: ppl.Mixture(10_000, "normal"), "the limit is 256"),
        (lambda: ppl.Mixture(2, {}), "at least one column"),
        (lambda: ppl.Mixture(2, "normal", group=["a", "b"]), "name of one column"),
        (lambda: ppl.Mixture(2, "normal", group="y"), "both the group and"),
        (lambda: ppl.Mixture(2, "normal", membership="y"), "meant to explain"),
        (lambda: ppl.Mixture(2, ppl.Emission("normal", loc="lag(y)")), "rows have no order"),
        (lambda: ppl.Mixture(2, "normal", "x", fixed={"weights": 0.5}), "Unknown parameter"),
        (lambda: ppl.Mixture(2, "categorical").fit({"a": [1], "b": [2]}), "dict.fromkeys"),
    ],
)
def test_a_bad_model_is_refused(make, message):
    with pytest.raises(ppl.DataError, match=message):
        make()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(u=d["u"].where(d.index != 3)), "'u' .* at row 3"),
        (lambda d: d.assign(x=d["x"].where(d.index != 3)), "'x' is missing at row 3"),
        (lambda d: d.assign(g=d["g"].where(d.index != 3)), "'g' is missing at row 3"),
        (lambda d: d.assign(u=d["x"]), "'u' changes within group"),
        (lambda d: d.assign(label=d.index % 2), "'labels' changes within group"),
        (lambda d: d.assign(w=-1.0), "'w' is negative or missing at row 0"),
        (lambda d: d.assign(y="1,5"), "'y' must hold numbers"),
        (lambda d: d.assign(n=0.5), "'n' must hold counts"),
        (lambda d: d.assign(z=np.inf), "'z' is infinite at row 0"),
        (lambda d: d.rename(columns={"y": "Y"}), "Did you mean 'Y'"),
        (lambda d: d.head(0), "no rows"),
    ],
)
def test_bad_data_is_refused_by_name(change, message):
    with pytest.raises(ppl.DataError, match=message):
        oracle.model("g").fit(change(oracle.frame(0)), weights="w", labels="label")


def test_impossible_and_unseen_answers():
    probs = pd.DataFrame({"no": [1.0, 1.0], "yes": [0.0, 0.0]})
    known = classes(2, ["y"]).with_params(weights=[0.5, 0.5], y_probs=probs)
    assert known.score_samples(["no", "yes"]).tolist() == [0, -np.inf]
    with pytest.raises(ppl.DataError, match="Row 1 is impossible"):
        known.predict(["no", "yes"])
    with pytest.raises(ppl.DataError, match=r"has not seen at row 0 \('maybe'\)"):
        known.predict(["maybe"])


def test_a_discrete_column_of_a_gaussian_mixture_is_sent_here():
    (finding,) = ppl.GaussianMixture(2).bind(np.arange(60) % 2).findings()
    assert finding.remedy == "Use the 'bernoulli' family, in a ppl.Mixture."


@slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("count", "n_items", "options", "lacking"),
    [
        (2, 1, {}, 2),
        (2, 2, {}, 2),
        (2, 3, {}, 0),
        # There are more patterns than parameters, and yet one is undetermined.
        (3, 4, {}, 1),
        (5, 5, {}, 0),
        (2, 2, {"group": "g"}, 0),
        (2, 2, {"membership": "g"}, 0),
        (2, 2, {"fixed": {"q1_probs": [[0.9, 0.1], [0.2, 0.8]]}}, 0),
    ],
)
def test_too_many_classes_are_called_unidentified(count, n_items, options, lacking):
    rows = answers(n_items)
    bound = classes(count, rows, **options).bind(rows.assign(g=rows.index // 2))
    found = [finding.message for finding in bound.findings() if finding.code == "unidentified"]
    assert [f"leaves {lacking} of" in message for message in found] == [True] * bool(lacking)


@slow
def test_one_item_fits_with_a_warning_and_binomials_need_trials():
    rows = answers(1)
    with pytest.warns(ppl.FitWarning, match="unidentified"):
        assert_sound(classes(2, rows).fit(rows))
    for trials, codes in [(2, ["unidentified"]), (3, [])]:
        bound = ppl.Mixture(2, ppl.Emission("binomial", total_count=trials)).bind([0, 1, 2] * 5)
        assert [finding.code for finding in bound.findings()] == codes


@slow
@pytest.mark.ci
def test_the_form_of_the_data_does_not_matter():
    import polars

    rows = answers().mask(np.random.default_rng(0).random((400, 4)) < 0.1)
    rows.iloc[0] = None
    model = classes(2, rows)
    fit = model.fit(rows)
    np.testing.assert_allclose(fit.predict_proba().iloc[0], fit.values["weights"])
    assert fit.n_observations == 399
    table = rows.value_counts(dropna=False).reset_index()
    shuffled = rows.sample(frac=1, random_state=0).rename(index=str)
    others = [
        model.fit(table, weights="count"),
        model.fit(shuffled),
        model.fit(rows.astype("category"), seed=1),
        model.fit(polars.from_pandas(rows)),
        model.fit(rows.to_numpy(object)),
        model.fit((rows == "yes").astype("boolean").mask(rows.isna()), init="kmeans"),
    ]
    for other in others:
        assert (other.bic, other.icl) == pytest.approx((fit.bic, fit.icl), rel=1e-6)
        np.testing.assert_allclose(other.values["q1_probs"], fit.values["q1_probs"], atol=1e-4)
    assert others[1].predict().equals(fit.predict()[shuffled.index.astype(int)].rename(index=str))


@slow
def test_units_weights_and_named_labels_in_a_regression():
    rows, _, states = ppl.datasets.simulate_regressions()
    model, weights = ppl.Mixture(2, LINE), 1 + rows.index % 3
    fit = model.fit(rows)
    moved = model.fit(rows.assign(y=1000 * rows["y"] + 1e9, x1=rows["x1"] + 1e6))
    assert moved.predict().equals(fit.predict())
    np.testing.assert_allclose(moved.values["y_scale"], 1000 * fit.values["y_scale"], rtol=1e-4)
    weighted, repeated = (
        model.fit(rows, weights=weights),
        model.fit(rows.loc[rows.index.repeat(weights)]),
    )
    assert weighted.history[-1] == pytest.approx(repeated.history[-1], rel=1e-9)
    names = states.map({0: "falls", 1: "<rises>"})
    named = model.fit(rows, labels=names.where(rows.index < 10))
    assert (named.predict(rows) == names).mean() > 0.8
    assert named.params["y_loc_coef"].sel(component="<rises>", y_loc_term="x1") > 0.9


@slow
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("priors", ["weak", "flat"])
def test_an_answer_that_one_class_never_gives_and_a_covariate_that_separates(priors):
    rows, _, states = ppl.datasets.simulate_classes(400, 4, 2)
    rows = rows.assign(q1=rows["q1"].where(states == 1, "no"), age=states + rows["age"] / 100)
    fit = classes(2, rows.columns[1:], membership="age", priors=priors).fit(rows)
    assert_sound(fit)
    assert fit.values["q1_probs"][0, 1] < 0.02 and (fit.predict() == states).mean() > 0.97
    assert fit.profiles()["estimate"].between(0, 1).all()


@slow
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize(("n_rows", "n_far"), [(100, 3), (100, 2), (12, 3), (7, 0)])
def test_a_component_with_fewer_rows_than_terms(n_rows, n_far):
    rows = ppl.datasets.simulate_regressions(n_rows, 4, 1).data
    rows.loc[: n_far - 1, "y"] += 50
    fit = ppl.Mixture(2, ppl.Emission("normal", loc="x1 + x2 + x3 + x4")).fit(rows)
    assert_sound(fit)
    assert fit.values["y_scale"].min() > 0.02
