"""Files of format 1 open and give the answers that they gave when they were written."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ppl_models as ppl
from ppl_models.core import codec
from tests.old_answers import answers

FOLDER = Path(__file__).parent / "fixtures" / "format_1"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.nc")))
def test_an_old_file_gives_its_stored_answers_and_saves_again(name, tmp_path):
    stored = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    fit = ppl.load(FOLDER / f"{name}.nc")
    fit.save(tmp_path / "again.nc")
    for found in (answers(fit), answers(ppl.load(tmp_path / "again.nc"))):
        assert found.keys() == stored.keys()
        for key, value in stored.items():
            np.testing.assert_allclose(found[key], value, rtol=1e-6, atol=1e-9, err_msg=key)


def test_an_arrow_dictionary_column_comes_back_as_it_was_read():
    ids = ppl.load(FOLDER / "arrow_dictionary.nc").problem.training_data["id"]
    assert ids.dtype == pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))
    assert ids.tolist() == np.repeat(list("abcd"), 30).tolist()


def test_an_old_design_with_repeated_transforms_predicts_row_by_row():
    fit = ppl.load(FOLDER / "repeated_transforms.nc")
    first, second = (fit.transition_matrix({"x": [0.9, x], "a b": [1.0, x]})[0] for x in (0.9, 0.1))
    np.testing.assert_allclose(first, second, rtol=1e-12)


@pytest.mark.parametrize(
    ("distinct", "dtype"),
    [
        ([1.5, 0.0], "Sparse[float64, 1.5]"),
        ([3, 4], "dictionary<values=int64, indices=int32, ordered=1>[pyarrow]"),
        ([[1], [2, 3]], "list<item: int64>[pyarrow]"),
        (
            [pd.Timestamp("2020-01-01T00:00+01:00"), pd.Timestamp("2020-07-01T00:00+02:00")],
            "datetime64[us, tzfile('/usr/share/zoneinfo/Europe/Paris')]",
        ),
    ],
)
def test_other_dtypes_whose_names_pandas_cannot_read_keep_their_values(distinct, dtype):
    arrays = []
    parts = [codec.encode(part, arrays) for part in (np.array([1, 0, -1]), distinct, dtype)]
    column = codec.decode({"coded_column": parts}, arrays)
    assert list(column[:2]) == distinct[::-1]
    assert pd.isna(column[2])


@pytest.mark.slow
@pytest.mark.ci
def test_an_old_file_keeps_the_priors_under_which_it_was_fitted(x64):
    stored = json.loads((FOLDER.parent / "format_1_log_priors.json").read_text(encoding="utf-8"))
    for name, wanted in stored.items():
        fit = ppl.load(FOLDER.parent / f"{name}.nc")
        found = fit.problem.log_priors({key: value[None] for key, value in fit.values.items()})
        assert {key: value[0] for key, value in found.items()} == pytest.approx(wanted), name
