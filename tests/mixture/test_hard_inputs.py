"""Data as users have it, and inputs that have broken other mixture programs."""

import _thread
import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl
from tests.mixture import oracle

PLAIN, DEEP = ppl.GaussianMixture(3), ppl.DeepGaussianMixture((2, 2), (2, 1))
both = pytest.mark.parametrize("model", [PLAIN, DEEP], ids=["plain", "deep"])
ENGINES = ["em", *(pytest.param(name, marks=pytest.mark.slow) for name in ("map", "svi", "nuts"))]


def data_for(model):
    if model is PLAIN:
        return (ppl.datasets.simulate_clusters(600, 3, seed=1).data * 64).round()
    return (ppl.datasets.simulate_deep_clusters(600, seed=1).data * 64).round()


def quick(model, y, **options):
    return model.fit(y, n_starts=3, **options)


def assert_same_density(a, b):
    """To the tolerance of the ridges along which a deep fit stops."""
    for name, value in a.paths.items():
        np.testing.assert_allclose(value, b.paths[name], atol=2e-3 * np.abs(value.values).max())


@both
@pytest.mark.parametrize("index", ["text", "duplicated", "levels"])
def test_row_order_and_index_do_not_matter(model, index):
    y = data_for(model)
    order = np.random.default_rng(0).permutation(600)
    labels = {
        "text": pd.Index([f"r{i}" for i in order]),
        "duplicated": pd.Index(order % 7),
        "levels": pd.MultiIndex.from_arrays([order % 2, order]),
    }[index]
    clean, fit = quick(model, y), quick(model, y.iloc[order].set_axis(labels))
    assert_same_density(fit, clean)
    for result in (fit.predict(), fit.predict_proba(), fit.score_samples(), fit.impute()):
        assert result.index.equals(labels)
    np.testing.assert_array_equal(fit.predict(), clean.predict().to_numpy()[order])


@both
def test_column_order_does_not_matter(model):
    y = data_for(model)
    clean, fit = quick(model, y), quick(model, y.iloc[:, ::-1])
    assert fit.predict(y.assign(note="ignored")).equals(clean.predict())
    assert fit.log_likelihood == pytest.approx(clean.log_likelihood, abs=0.01)
    assert len(ppl.compare({"one": clean, "other": fit})) == 2


@pytest.mark.parametrize(
    "dtype", ["Float64", "Int32", "int16", "float32", "double[pyarrow]", "category", object]
)
def test_dtypes_and_names_do_not_matter(dtype):
    y = data_for(PLAIN)
    given = y.astype(dtype).set_axis(["a b", "bé", "c/d"], axis=1)
    oracle.assert_same(quick(PLAIN, given), quick(PLAIN, y), 1e-12)


def test_other_containers_and_missing_markers():
    y = oracle.with_gaps(data_for(PLAIN).assign(x3=lambda y: y["x3"] > 0).astype(float))
    expected = quick(PLAIN, y)
    nullable = y.astype({"x1": "Int64", "x2": "double[pyarrow]", "x3": "boolean"})
    masked = np.ma.masked_equal(y.fillna(-999).to_numpy(), -999)
    for given in (nullable, masked, y.to_numpy().tolist(), y.to_dict("list")):
        oracle.assert_same(quick(PLAIN, given), expected, 1e-12)
    filled = expected.impute(y.assign(note="kept"))
    assert filled.notna().all().all()
    assert (filled["note"] == "kept").all()
    assert filled[y.columns].where(y.notna()).equals(y)
    assert type(expected.impute(y.to_numpy())) is np.ndarray


@both
@pytest.mark.parametrize(("factor", "shift"), [(1000, 0), (1, 1e9)])
def test_units_do_not_matter(model, factor, shift):
    y = data_for(model)
    # Rounding can send one deep start to another mode, so this needs the whole search.
    clean, fit = model.fit(y), model.fit(y.assign(x1=y["x1"] * factor + shift))
    assert fit.predict().equals(clean.predict())
    back = (fit.paths["loc"][:, 0] - shift) / factor
    np.testing.assert_allclose(back, clean.paths["loc"][:, 0], atol=0.1)
    assert fit.log_likelihood + 600 * np.log(factor) == pytest.approx(
        clean.log_likelihood, abs=0.05
    )


def test_far_apart_clusters_keep_their_own_width():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(3, 200, 3)) + np.array([0, 1e3, 1e6])[:, None, None]
    fit = PLAIN.fit(y.reshape(-1, 3))
    np.testing.assert_allclose(fit.values["covariance"], [np.cov(part.T) for part in y], atol=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y.assign(x2=["1", "1,5", *"2" * 598]), r"'x2' must hold numbers.*row 1 \('1,5'"),
        (lambda y: y.assign(x3=y["x3"].mask(y.index == 4, np.inf)), "'x3' is infinite at row 4"),
        (lambda y: y.assign(x1=pd.Timestamp("2020-01-01")), "'x1' must hold numbers"),
        (lambda y: y.iloc[:0], "no rows"),
        (lambda y: y.assign(x1=np.nan), "'x1' is missing in every row"),
        (lambda y: y.set_axis(["a", "a", "b"], axis=1), "Several columns are named 'a'"),
        (lambda y: np.zeros((2, 2, 2)), "3 dimensions"),
        (lambda y: [[1, 2], [3]], "rows of one length"),
    ],
)
def test_bad_data_is_refused_by_name(change, message):
    with pytest.raises(ppl.DataError, match=message):
        PLAIN.fit(change(data_for(PLAIN)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: quick(PLAIN, y).predict(y.rename(columns={"x1": "X1"})), "Did you mean 'X1'"),
        (lambda y: quick(PLAIN, y).predict(np.ones((4, 2))), "has 2 columns, but the fit has 3"),
        (lambda y: quick(PLAIN, y).predict(layer=2), "no layer 2"),
        (lambda y: PLAIN.fit(y, weights=y["x1"]), "'weights' is negative"),
        (lambda y: PLAIN.fit(y, weights=[1, 2]), "each of the 600 rows"),
        (lambda y: PLAIN.fit(y, weights=pd.Series(1, y.index + 1)), "index of weights"),
        (lambda y: PLAIN.fit(y, labels=y.index % 4), "4 different labels"),
        (lambda y: PLAIN.fit(y, labels=y.index % 2 - 1), "unknown label with NaN"),
        (lambda y: PLAIN.fit(y, init="kmean"), "Did you mean 'kmeans'"),
        (lambda y: ppl.GaussianMixture(2, "ful"), "Did you mean 'full'"),
        (lambda y: ppl.GaussianMixture(0), "at least 1"),
        (lambda y: ppl.DeepGaussianMixture((2, 2), (2, 2)), "decrease strictly"),
        (lambda y: ppl.DeepGaussianMixture(2, 3).fit(y), "decrease strictly.*3 columns"),
        (lambda y: ppl.DeepGaussianMixture((2, 2), 2), "one entry per layer"),
        (lambda y: ppl.DeepGaussianMixture((100,) * 3, (3, 2, 1)), "1,000,000 paths.*4,096"),
        (lambda y: ppl.GaussianMixture(30).fit(np.eye(2, 1000)), "limit is 20,000,000"),
        (
            lambda y: ppl.GaussianMixture(1).with_params(
                loc=[[0, 0]], covariance=[[[1, 2], [2, 1]]]
            ),
            "positive definite",
        ),
        (
            lambda y: ppl.GaussianMixture(
                2, "tied", fixed={"covariance": np.where(np.eye(3), np.nan, 0)}
            ).fit(y),
            "each matrix whole",
        ),
    ],
)
def test_bad_requests_are_refused_with_the_rule(call, message):
    with pytest.raises(ppl.DataError, match=message):
        call(data_for(PLAIN))


@both
def test_seeds_differ_in_their_starts_but_not_in_their_labels(model):
    first, second = (model.fit(data_for(model), seed=seed) for seed in (0, 1))
    assert {c[0] for c in first.report.climbs} != {c[0] for c in second.report.climbs}
    assert first.predict().equals(second.predict())
    assert first.predict(data_for(model)).equals(first.predict())
    assert first.log_likelihood == pytest.approx(second.log_likelihood, abs=0.05)


def test_surplus_components_are_named():
    fit = PLAIN.fit(np.random.default_rng(0).normal(size=(300, 3)))
    oracle.assert_fits(fit)
    assert {"empty", "duplicate"} & set(fit.diagnose().codes)


DEGENERATE = {
    "identical": np.ones((20, 3)),
    "constant": np.c_[np.random.default_rng(0).normal(size=(50, 2)), np.full(50, 0.1)],
    "collinear": np.random.default_rng(0).normal(size=(50, 1)) * [1, 2, 3],
    "wide": np.random.default_rng(0).normal(size=(2, 3)),
    "one row": np.array([[1.0, 2, 3]]),
}


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("method", ENGINES)
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_data_fits(name, method):
    options = {"nuts": {"draws": 50, "warmup": 50}, "svi": {"max_iter": 300}}.get(method, {})
    fit = PLAIN.fit(DEGENERATE[name], method, **options)
    oracle.assert_fits(fit)
    if method in ("em", "map"):
        assert fit.trustworthy
    else:  # so few draws need not mix, but each is a mixture
        np.testing.assert_allclose(fit.draws["weights"].sum(-1), 1)
        assert (np.linalg.eigvalsh(fit.draws["covariance"]) > 0).all()


@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_data_fits_a_deep_mixture(name):
    oracle.assert_fits(quick(DEEP, np.tile(DEGENERATE[name], 2)))


def test_two_float32_rows_fit():
    fit = ppl.GaussianMixture(2).fit(np.array([[9999], [0]], np.float32))
    oracle.assert_fits(fit)


def test_a_collapse_under_flat_priors_is_reported():
    with pytest.warns(ppl.FitWarning, match="shrunk to its floor"):
        fit = ppl.GaussianMixture(2, priors="flat").fit(DEGENERATE["collinear"])
    assert (np.linalg.eigvalsh(fit.values["covariance"]) > 0).all()


def test_heavy_overlap_does_not_stop_on_the_plateau():
    from scipy.optimize import minimize
    from scipy.stats import norm

    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 1, 300), rng.normal(1.5, 1, 100)]
    fit = ppl.GaussianMixture(2, "tied", priors="flat").fit(y)

    def loss(x):
        return -np.log(norm.pdf(y[:, None], x[:2], x[2]) @ [x[3], 1 - x[3]]).sum()

    bounds = [(-5, 5), (-5, 5), (0.1, 5), (0.01, 0.99)]
    best = -minimize(loss, [0, 1.5, 1, 0.75], bounds=bounds, tol=1e-14).fun
    assert fit.log_likelihood > best - 1e-5
    assert best > norm.logpdf(y, y.mean(), y.std()).sum() + 0.05


def test_an_empty_row_gets_the_weights_and_changes_nothing():
    y = oracle.with_gaps(data_for(PLAIN)).dropna(how="all")
    fit = quick(PLAIN, y.reindex([*y.index, -1]))
    np.testing.assert_allclose(fit.predict_proba().loc[-1], fit.values["weights"])
    assert fit.score_samples().loc[-1] == pytest.approx(0, abs=1e-12)
    assert fit.n_observations == len(y)
    assert fit.log_likelihood == pytest.approx(oracle.posterior(fit.values, y)[0].sum())
    oracle.assert_same(fit, quick(PLAIN, y))


@pytest.mark.parametrize("model", [PLAIN, pytest.param(DEEP, marks=pytest.mark.slow)])
def test_a_weight_of_two_is_the_row_twice(model):
    y, counts = data_for(model), np.arange(600) % 3
    shuffled = pd.Series(counts).sample(frac=1, random_state=0)
    weighted, repeated = (
        quick(model, y, weights=shuffled),
        quick(model, y.loc[y.index.repeat(counts)]),
    )
    assert_same_density(weighted, repeated)
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-6 if model is PLAIN else 0.05)


def test_components_with_equal_first_means_align():
    rng, loc = np.random.default_rng(0), np.array([[0, -3.0, 0], [0, 0, 0], [0, 3, 0]])
    known = PLAIN.with_params(weights=np.ones(3) / 3, loc=loc, covariance=[np.eye(3)] * 3)
    draws = {name: np.stack([value] * 50) for name, value in known.values.items()}
    draws["loc"] = draws["loc"] + rng.normal(0, 0.3, (50, 3, 3))
    labels = known.problem.labels
    mixed = labels.permute(draws, rng.permuted(np.tile(np.arange(3), (50, 1)), axis=1))
    np.testing.assert_array_equal(labels.align(mixed, known.values)[0]["loc"], draws["loc"])


@pytest.mark.slow
@pytest.mark.ci
def test_odd_names_weights_and_labels_survive_a_file_and_html(tmp_path):
    y = oracle.with_gaps(data_for(PLAIN)).set_axis(["<script>", "$a_b", "é/x"], axis=1)
    labels = ["<b>", *[None] * 599]
    fit = quick(PLAIN, y, weights=np.arange(600) % 2 + 0.5, labels=labels)
    before = y.copy()
    y.iloc[:, :] = 0
    fit.save(tmp_path / "fit.nc")
    for loaded in (ppl.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert loaded.predict_proba().equals(fit.predict_proba())
        assert loaded.impute().where(before.notna()).equals(before)
        assert (loaded.bic, loaded.score()) == (fit.bic, fit.score())
    assert "&lt;script&gt;" in fit._repr_html_()
    assert "<script>" not in fit._repr_html_()


def test_many_sizes_share_a_compilation(compilations):
    y = data_for(PLAIN)
    for n_rows in range(100, 600, 50):
        quick(PLAIN, y[:n_rows])
    assert len(compilations) <= 2


@pytest.mark.slow
def test_an_interrupted_fit_stops_and_the_next_works():
    y = data_for(DEEP)
    expected = quick(DEEP, y).log_likelihood
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        DEEP.fit(y, n_starts=1, tol=0, max_iter=100_000)
    signal.signal(signal.SIGINT, previous)
    assert quick(DEEP, y).log_likelihood == expected
