"""Every value that a fit may hold comes back from the codec with the same type and value."""

import datetime as dt
import enum
import json
import re
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import dateutil.tz
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpyro.distributions import constraints, transforms

import ppl_models as ppl
from ppl_models.core import codec


class Mood(enum.Enum):
    CALM = "c"
    TENSE = (1, 2)


class Grade(enum.IntEnum):
    LOW = 1


PARIS = ZoneInfo("Europe/Paris")
DAYS = pd.date_range("2021-03-26", periods=4, unit="s")
SCALARS = [
    *(None, 1, 1.0, True, "1", "", "a\0b", "a\0c", "\ud800", float("nan"), -0.0, 10**30, 1j),
    *(b"\xff\0", pd.NA, pd.NaT, Decimal("1.10"), Fraction(1, 3), UUID(int=5), Path("a/b")),
    *(
        Mood.TENSE,
        Grade.LOW,
        (1, ("a", None)),
        frozenset("a"),
        range(1, 9, 2),
        re.compile("a", re.I),
    ),
    *(np.float16(0.1), np.float32(0.1), np.uint64(2**63), np.True_, np.longdouble(1) / 3),
    *(np.datetime64("2020-03", "M"), np.datetime64(5, "ns"), np.timedelta64(3, "D")),
    *(dt.date(1, 1, 1), dt.time(1, 2, 3, 4, dt.UTC), dt.datetime(9999, 1, 1), dt.timedelta(10**6)),
    *(dt.datetime(2021, 10, 31, 2, 30, tzinfo=PARIS, fold=1), pd.Timestamp(1, tz=PARIS), DAYS[0]),
    *(pd.Timedelta(3, "s").as_unit("s"), pd.Period("2020Q1", "Q-MAR"), pd.Interval(0, 1.5, "both")),
]
ARROW = [
    pa.array(["b", "a", None, "b"]).dictionary_encode(),
    pa.chunked_array([pa.array(pair).dictionary_encode() for pair in (["b", "a"], ["c", None])]),
    pa.array([Decimal("1.10"), None, 2, 3], pa.decimal128(5, 2)),
    pa.array([[1], None, [], [2, 3]]),
    pa.array([{"a": 1}, None, {"a": 2}, {"a": 1}]),
    pa.nulls(4),
    *(pa.array(["a", None, "", "é"], t) for t in (pa.string(), pa.large_string(), pa.binary())),
    *(
        pa.array([1, None, 3, 1], t)
        for t in (pa.date32(), pa.timestamp("ms", "Asia/Tokyo"), pa.duration("s"), pa.time64("us"))
    ),
    pa.array([np.nan, None, 1, 2]),
]
COLUMNS = [
    *(pd.arrays.ArrowExtensionArray(array) for array in ARROW),
    *(np.arange(4).astype(t) for t in ("?", "i1", "u8", "f4", "c16", "M8[ms]", "m8[s]", "O")),
    *(pd.array([1, None, 0, 1], t) for t in ("Int8", "UInt64", "Float32", "boolean")),
    *(
        pd.array(["a\0b", None, "a\0c", "a"], pd.StringDtype(storage, missing))
        for storage in ("python", "pyarrow")
        for missing in (pd.NA, np.nan)
    ),
    *(
        DAYS.tz_localize(zone).array
        for zone in (PARIS, "UTC", dt.timezone(dt.timedelta(hours=5.5)))
    ),
    *(DAYS.to_period("W").array, pd.interval_range(DAYS[0].tz_localize(PARIS), periods=4).array),
    *(
        pd.arrays.SparseArray([1.5, 0, np.nan, 1.5], fill_value=1.5),
        pd.arrays.SparseArray([0, 1] * 2),
    ),
    *(pd.cut([1, 5, np.nan, 2], 2), pd.Categorical(list("baab"), list("cba"), ordered=True)),
    *(np.array(items, object) for items in (list("abab"), [1, 1.0, True, "1"], [None, np.nan] * 2)),
    np.array(DAYS.to_pydatetime(), object),
]
INDEXES = [
    *(pd.RangeIndex(8, 0, -2), DAYS, DAYS.tz_localize(PARIS), pd.bdate_range("2021", periods=4)),
    *(
        pd.timedelta_range(0, periods=4, freq="2h"),
        pd.Index([(1, 2), 1, 1, "a"], tupleize_cols=False),
    ),
    pd.MultiIndex.from_arrays([DAYS, pd.Categorical(["a", None, "b", "a"])], names=[0, None]),
]


def round_trip(value):
    arrays = []
    node = json.loads(json.dumps(codec.encode(value, arrays)))
    assert all(a.ndim == 1 and a.dtype.isnative and a.dtype.kind in "iuf" for a in arrays)
    return codec.decode(node, [array.copy() for array in arrays])


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, pd.DataFrame):
        assert_same(found.columns, wanted.columns)
        for i in range(wanted.shape[1]):
            assert_same(found.iloc[:, i], wanted.iloc[:, i])
    elif isinstance(wanted, pd.Series | pd.Index | np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert repr(found.tolist()) == repr(wanted.tolist())
        assert repr(found) == repr(wanted)
        if isinstance(wanted, pd.Series):
            assert_same(found.index, wanted.index)
    else:
        assert repr(found) == repr(wanted)


@pytest.mark.parametrize("value", SCALARS, ids=ascii)
def test_a_single_value(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize("values", COLUMNS, ids=lambda values: str(values.dtype))
def test_a_column_or_index_whole_sliced_and_empty(values):
    for part in (values, values[1::2], values[:0]):
        for container in (pd.Series, pd.Index):
            wanted = container(part, dtype=part.dtype, name=("a", 1))
            assert_same(round_trip(wanted), wanted)


@pytest.mark.parametrize(
    "dtype",
    ["f2", ">f8", ">i2", "g", "U3", "S3", "T", "M8[Y]", ">M8[as]", "m8[W]", "?", jnp.bfloat16],
    ids=str,
)
def test_an_array(dtype):
    whole = np.arange(6).astype(dtype).reshape(2, 3)
    for array in (whole, whole.T, whole[0, ::2], whole[:0], whole[0, 0, ...]):
        assert_same(round_trip(array), array)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_frame(seed):
    rng = np.random.default_rng(seed)

    def some(options, count=4):
        return [options[i] for i in rng.integers(len(options), size=count)]

    mixed, names = (np.fromiter(some(SCALARS), object) for _ in range(2))
    columns = [pd.Series(values, dtype=values.dtype) for values in (*some(COLUMNS, 3), mixed)]
    frame = pd.DataFrame(dict(enumerate(columns)))
    frame.columns = some([pd.Index(names, object, tupleize_cols=False), *INDEXES], 1)[0]
    frame.index = some([*INDEXES, pd.Index(columns[0])], 1)[0]
    frame = frame.iloc[rng.permutation(4)] if seed % 2 else frame
    with pd.option_context("display.max_rows", 9):
        assert_same(round_trip({"frame": [frame]})["frame"][0], frame)


def test_a_zone_of_another_library_keeps_its_rules():
    try:
        days = DAYS.tz_localize(dateutil.tz.gettz("Europe/Paris"))
    except AttributeError:
        pytest.skip("this pandas cannot read this dateutil's zones")
    pd.testing.assert_index_equal(round_trip(days), DAYS.tz_localize(PARIS))


def test_labelled_and_foreign_arrays():
    table = xr.DataArray(np.eye(2), {"to": ["b", "a"]}, ("from", "to"), "moves")
    xr.testing.assert_identical(round_trip(table), table)
    for values in (jnp.arange(3), pa.array([0, 1, 2])):
        assert round_trip(values).tolist() == [0, 1, 2]


def test_an_enumeration_that_the_process_lacks_is_copied_once():
    text = json.dumps(codec.encode([Mood.CALM, Mood.TENSE], [])).replace(Mood.__module__, "absent")
    calm, tense = codec.decode(json.loads(text), [])
    assert (repr(calm), tense.value) == (repr(Mood.CALM), (1, 2))
    assert type(calm) is type(tense) is not Mood


NORMAL, HALVES = dist.Normal(1.0, 2.0), np.full(2, 0.5)
PRIORS = {
    "truncated": lambda: dist.TruncatedNormal(1.0, 2.0, low=0.0, high=3.0).expand([2]).to_event(1),
    "mixture": lambda: dist.Mixture(dist.Categorical(HALVES), dist.Normal(np.array([0.0, 3]))),
    "general mixture": lambda: dist.MixtureGeneral(
        dist.Categorical(HALVES), [NORMAL, dist.Exponential()], support=constraints.real
    ),
    "masked": lambda: NORMAL.expand([2]).mask(np.array([True, False])),
    "improper": lambda: dist.ImproperUniform(constraints.interval(0.2, 3.0), (), ()),
    "multivariate": lambda: dist.MultivariateNormal(HALVES, np.eye(2) + 0.5),
    "wishart": lambda: dist.InverseWishart(4.0, np.eye(2) + 0.5),
    "domain": lambda: dist.TransformedDistribution(
        dist.Exponential(), transforms.AffineTransform(0.3, 2.0, constraints.positive)
    ),
    "inverse": lambda: dist.TransformedDistribution(dist.Gamma(2.0), transforms.ExpTransform().inv),
}


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_keeps_its_density_and_support(name):
    prior = PRIORS[name]()
    found, point = round_trip(prior), np.eye(2) if prior.event_dim == 2 else np.array([0.5, 2])
    assert repr(found.support) == repr(prior.support)
    np.testing.assert_allclose(found.log_prob(point), prior.log_prob(point), 1e-6)


def test_a_file_cannot_name_other_code():
    for tag, name in (("object", "os.system"), ("numpyro", "Path"), ("constraint", "np")):
        with pytest.raises(ppl.DataError, match="not part of ppl_models or NumPyro"):
            codec.decode({tag: [name, codec.encode({}, [])]}, [])
