"""Any library's frame, in any dtype, with any names and row order, gives the clean result."""

import datetime
import decimal
import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models import ports

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(reached its cap|The fits of):ppl_models.FitWarning"
)
STEPS = {"max_iter": 3, "tol": 0}
RNG = np.random.default_rng(0)
HIGH = np.arange(120) // 5 % 2
PANEL = pd.DataFrame(
    {
        "id": np.arange(120) // 30,
        "t": np.arange(120) % 30,
        # Eighths are exact in every dtype.
        "y": np.round(8 * RNG.normal(4 * HIGH)) / 8,
        "symbol": np.where(RNG.random(120) < 0.2 + 0.6 * HIGH, "up", "down"),
    }
)
PANEL.loc[[7, 64], "y"] = np.nan
ROWS = pd.DataFrame(
    np.round(8 * RNG.normal(4 * HIGH[:, None], 1, (120, 2))) / 8, columns=["a", "b"]
)
ROWS.loc[3, "b"] = np.nan
ROWS["weight"] = RNG.integers(1, 4, 120)
COUNTS = pd.DataFrame(RNG.poisson(np.where(HIGH[:40, None], [5, 4, 1, 0.2], [0.2, 1, 4, 5])))
COUNTS.columns = list("pqrs")
RESPONSE = np.round(8 * RNG.normal(3 * HIGH[:40])) / 8


def arrow(kind):
    return lambda column: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(column).cast(kind)))


def as_decimal(column):
    return column.map(lambda value: None if np.isnan(value) else decimal.Decimal(value))


def days(column):
    return pd.Timestamp("2021-03-10") + pd.to_timedelta(column, "D")


def astype(*dtypes):
    return [lambda column, dtype=dtype: column.astype(dtype) for dtype in dtypes]


def dictionary(column):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(column).dictionary_encode()))


REALS = [*astype("float64", "float32", "Float64", "Float32", "double[pyarrow]", object), as_decimal]
WHOLE = astype("int64", "int8", "uint16", "Int32", "float64", "int64[pyarrow]", object, "category")
TEXT = [*astype("str", object, "string", "category"), arrow(pa.large_string()), dictionary]
TIMES = [
    *WHOLE,
    *astype(str),
    days,
    lambda column: days(column).dt.as_unit("ms").dt.tz_localize("America/New_York"),
    lambda column: days(column).dt.date,
    lambda column: days(column).dt.strftime("%Y-%m-%d"),
    lambda column: arrow(pa.date32())(days(column)),
    lambda column: pd.to_timedelta(column, "h"),
]
KEYS = [*TIMES, lambda column: dictionary(column.astype(str))]
LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas with an index": lambda frame: frame.set_axis([f"r{i % 7}" for i in frame.index]),
    "polars": lambda frame: pl.from_arrow(pa.Table.from_pandas(frame, preserve_index=False)),
    "lazy polars": lambda frame: LIBRARIES["polars"](frame).lazy(),
    "Arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "Arrow with an index": pa.Table.from_pandas,
    "Arrow batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "dict": lambda frame: {name: column.array for name, column in frame.items()},
}
# Each set of names is compiled anew, so there are few. Only pandas allows the last.
NAMES = [["0", "state", "a/b", "größe"], ["lag(y)", "<b>", "draw", "transition"], [1, -2.5, 0, ""]]


@st.composite
def frames(draw, clean, dtypes):
    """``clean`` in another guise, what each column is now called, and the order of its rows."""
    library = draw(st.sampled_from(sorted(LIBRARIES)))
    pool = NAMES if "pandas" in library or library == "dict" else NAMES[:-1]
    names = dict(zip(clean, draw(st.sampled_from(pool)), strict=False))
    rows = np.random.default_rng(draw(st.integers(0, 2**16))).permutation(len(clean))
    rows = rows if draw(st.booleans()) else np.sort(rows)
    frame = pd.DataFrame(
        {
            names[name]: draw(st.sampled_from(dtypes[name]))(clean[name])
            for name in draw(st.permutations(list(clean)))
        }
    )
    return LIBRARIES[library](frame.iloc[rows]), names, rows


def saved_and_loaded(fit, folder):
    fit.save(folder / "fit.nc")
    return fit, ppl.load(folder / "fit.nc")


def fit_panel(data, names):
    emissions = {names["y"]: "normal", names["symbol"]: "categorical"}
    model = ppl.HMM(2, emissions, sequence=names["id"], order=names["t"])
    return model.fit(data, init={f"{names['y']}_loc": [0, 4]}, **STEPS)


def fit_rows(data, names):
    model = ppl.GaussianMixture(2, columns=[names["a"], names["b"]])
    start = {"weights": [0.5, 0.5], "loc": [[0, 0], [4, 4]], "covariance": [np.eye(2)] * 2}
    return model.fit(data, weights=names["weight"], init=start, **STEPS)


def fit_documents(counts, y, names):
    topics = pd.DataFrame([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]], columns=list("pqrs"))
    init = {"topics": topics.rename(columns=names)}
    return ppl.SupervisedLDA(2).fit(counts, y=y, init=init, **STEPS)


@functools.cache
def clean_fit(family):
    same = {name: name for name in (*PANEL, *ROWS, *COUNTS)}
    if family == "topics":
        return fit_documents(COUNTS, RESPONSE, same)
    return fit_panel(PANEL, same) if family == "hmm" else fit_rows(ROWS, same)


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=25)
@given(frames(PANEL, {"id": KEYS, "t": TIMES, "y": REALS, "symbol": TEXT}))
def test_a_hidden_markov_model_reads_any_frame(tmp_path_factory, drawn):
    (data, names, rows), clean = drawn, clean_fit("hmm")
    for fit in saved_and_loaded(fit_panel(data, names), tmp_path_factory.mktemp("hmm")):
        assert fit.n_observations == 120
        assert fit.diagnose().codes == clean.diagnose().codes
        assert fit.score(data) == pytest.approx(clean.log_likelihood, rel=1e-10)
        np.testing.assert_allclose(fit.values["transition"], clean.values["transition"], 1e-8)
        for given_again in (None, data):
            np.testing.assert_array_equal(fit.decode(given_again), clean.decode().iloc[rows])


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=20)
@given(frames(ROWS, {"a": REALS, "b": REALS, "weight": WHOLE}))
def test_a_mixture_reads_any_frame(tmp_path_factory, drawn):
    (data, names, rows), clean = drawn, clean_fit("mixture")
    for fit in saved_and_loaded(fit_rows(data, names), tmp_path_factory.mktemp("mixture")):
        assert fit.log_likelihood == pytest.approx(clean.log_likelihood, rel=1e-10)
        for given_again in (None, data):
            shares = fit.predict_proba(given_again)
            np.testing.assert_allclose(shares, clean.predict_proba().iloc[rows], atol=1e-9)
        np.testing.assert_allclose(fit.impute(data)[names["b"]], clean.impute()["b"].iloc[rows])


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=15)
@given(
    frames(COUNTS, dict.fromkeys(COUNTS, WHOLE)),
    st.sampled_from([np.array, list, pl.Series, pa.array]),
)
def test_a_topic_model_reads_any_frame(tmp_path_factory, drawn, vector):
    (data, names, rows), clean = drawn, clean_fit("topics")
    fitted = fit_documents(data, vector(RESPONSE[rows]), names)
    for fit in saved_and_loaded(fitted, tmp_path_factory.mktemp("topics")):
        assert fit.log_likelihood == pytest.approx(clean.log_likelihood, rel=1e-6)
        for given_again in (None, data):
            np.testing.assert_allclose(
                fit.predict(given_again), clean.predict().iloc[rows], 0, 1e-4
            )


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("library", ["polars", "lazy polars", "Arrow"])
def test_every_call_takes_other_libraries_frames(library):
    convert = LIBRARIES[library]
    panel, truth, _ = ppl.datasets.simulate_panel(3, 20)
    future = pd.DataFrame({"reward": [0.1, 0.9]})
    for call in (truth.state_probabilities, truth.score_sequences, truth.residuals, truth.simulate):
        assert call(convert(panel)).equals(call(panel))
    assert truth.forecast(convert(panel), 2, future=convert(future)).equals(
        truth.forecast(panel, 2, future=future)
    )
    assert truth.stationary(convert(future)).equals(truth.stationary(future))

    model, start = ppl.HMM(2, {"y": "normal"}, order="t"), {"init": {"y_loc": [0, 4]}} | STEPS
    ours, clean = (model.fit(data, by="id", **start) for data in (convert(PANEL), PANEL))
    assert ours.summary().equals(clean.summary())
    assert ours.apply("decode", convert(PANEL)).equals(clean.apply("decode", PANEL))
    each = [PANEL[PANEL["id"] == i] for i in range(4)]
    assert ours[0].score(list(map(convert, each))) == pytest.approx(clean[0].score(each))

    tables = [
        ports.hmm_unsupervised(data, "id", "symbol", 2, order_column="t", seed=0).A
        for data in (convert(PANEL), PANEL)
    ]
    assert tables[0].equals(tables[1])

    named = {"sequence_id_col": "id", "order_col": "t", "state_col": "symbol"}
    start = {"emission_probs": [[0.8, 0.2], [0.3, 0.7]], "max_iter": 3}
    ours, clean = (
        ports.fit_covariate_sequence_hmm(data, 2, **named, **start)
        for data in (convert(PANEL), PANEL)
    )
    assert ours.emission_probs.equals(clean.emission_probs)
    assert ours.training_data["y"].equals(clean.training_data["y"])


def test_known_parameters_in_other_libraries_frames_go_by_name():
    probs = {"up": [0.9, 0.2], "down": [0.1, 0.8]}
    chain = {"initial": pl.Series([0.5, 0.5]), "transition": [[0.9, 0.1], [0.1, 0.9]]}
    for table in (pl.DataFrame(probs), pa.table(probs)):
        known = ppl.HMM(2, "categorical").with_params(y_probs=table, **chain)
        assert known.score(["up"]) == pytest.approx(np.log(0.55))


@pytest.mark.slow
@pytest.mark.ci
def test_a_dataset_records_and_a_structured_array_are_read_by_name():
    clean = clean_fit("hmm")
    dataset = xr.Dataset.from_dataframe(PANEL.set_index(["id", "t"]))
    for data in (dataset, PANEL.to_dict("records"), PANEL.to_records(), list(PANEL.itertuples())):
        assert clean.score(data) == pytest.approx(clean.log_likelihood)
    mixture = clean_fit("mixture")
    dataset = xr.Dataset.from_dataframe(ROWS[["b", "a"]]).assign_coords(site="x")
    np.testing.assert_allclose(mixture.score_samples(dataset), mixture.score_samples())


@pytest.mark.slow
@pytest.mark.ci
def test_a_key_of_several_columns():
    clean = clean_fit("hmm")
    data = PANEL.assign(site=PANEL["id"] // 2, room=np.where(PANEL["id"] % 2, "b", "a"))
    model = ppl.HMM(2, clean.model.emissions, sequence=["site", "room"], order="t")
    fit = model.with_params(data.sample(frac=1, random_state=0), **clean.params)
    scores = fit.score_sequences()
    assert scores.index.tolist() == [(0, "a"), (0, "b"), (1, "a"), (1, "b")]
    np.testing.assert_allclose(scores, clean.score_sequences())
    ahead = fit.forecast(horizon=2)
    assert ahead.index.names == ["site", "room", "ahead"]
    np.testing.assert_allclose(ahead, clean.forecast(horizon=2))
    assert fit.simulate(n_sequences=2, length=3).shape == (6, 5)
    assert "(1, 'a')" in fit.plot_states(sequence=(1, "a")).get_title("left")


def test_no_output_overwrites_another():
    known = ppl.HMM(2, {"state": "categorical"}, sequence="ahead").with_params(
        initial=[1, 0], transition=np.eye(2), state_probs=[[0.3, 0.7], [0.5, 0.5]]
    )
    data = pd.DataFrame({"ahead": 0, "state": [0, 1], "hidden_state": ["mine", "too"]})
    ahead = known.forecast(data)
    assert ahead.index.names == ["ahead", "ahead_"]
    wanted = {"state_0": 1, "state_1": 0, "state_0_": 0.3, "state_1_": 0.7}
    assert ahead.iloc[0].to_dict() == pytest.approx(wanted)
    simulated = known.simulate(data, states=True)
    assert simulated[["hidden_state", "hidden_state_"]].to_numpy().tolist() == [
        ["mine", 0],
        ["too", 0],
    ]

    model = ppl.HMM(2, "normal", transition="estimate")
    known = model.with_params(initial=[1, 0], transition_coef=0, y_loc=0, y_scale=1)
    table = known.stationary({"estimate": 7.0})
    assert table.iloc[0].to_dict() == pytest.approx({"estimate_": 7, "estimate": 0.5})


def test_a_falsy_name_still_names_the_weights():
    data = PANEL.assign(group=PANEL["id"] // 2).rename(columns={"symbol": 0})
    data[0] = 2
    model = ppl.HMM(2, {"y": "normal"}, sequence="id", weights=0)
    fits = model.fit(data, by="group", init={"y_loc": [0, 4]}, **STEPS)
    assert fits[0].n_observations == 2 * 59


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": [1.0, 2.0], "t": [1]}, "columns of one length"),
        (object(), "not a object"),
        (np.float64(3), "must be a frame"),
        ([PANEL[["t"]], PANEL[["y"]]], "Sequence 0 has no column 'y'"),
        ([PANEL[["y"]], PANEL[["t"]]], "Sequence 1 has no column 'y'"),
        (pd.DataFrame({"y": [datetime.date(2020, 1, 1)]}), "'categorical' emission"),
    ],
)
def test_what_is_no_table_is_refused(data, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(2, {"y": "normal"}).fit(data)


@pytest.mark.parametrize(
    "call",
    [
        lambda: clean_fit("mixture").simulate(10**12),
        lambda: clean_fit("hmm").simulate(n_sequences=10**6, length=10**6),
        lambda: clean_fit("hmm").sample_paths(n=10**12),
        lambda: clean_fit("topics").simulate([10**12]),
        lambda: ppl.datasets.simulate_panel(10**12),
        lambda: ppl.datasets.simulate_casino(10**12),
        lambda: ppl.datasets.simulate_clusters(10**12),
        lambda: ppl.datasets.simulate_corpus(10**12),
        lambda: ppl.GaussianMixture(2).prior_predictive(ROWS, draws=10**12),
        lambda: ppl.GaussianMixture(2).fit(ROWS, "nuts", draws=10**12),
        lambda: ppl.GaussianMixture(2).fit(ROWS, n_starts=10**12),
    ],
)
def test_a_vast_request_is_refused_before_anything_is_made(call):
    with pytest.raises(ppl.DataError, match="limit is"):
        call()


def test_a_covariate_of_dates_is_told_how_to_become_numbers():
    frame = pd.DataFrame({"y": [0.1, 2.3, 0.4, 1.9], "day": pd.date_range("2020", periods=4)})
    with pytest.raises(ppl.DataError, match="Count it in days"):
        ppl.HMM(2, {"y": "normal"}, transition="day").fit(frame)
