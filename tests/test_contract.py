"""What every engine promises for every model."""

import functools
import importlib
import re
from pathlib import Path

import arviz as az
import numpy as np
import pytest

import ppl_models as ppl
from ppl_models.inference.engines import ENGINES
from ppl_models.workflow.model import Model

FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/contract_cases.py"))
CASES = {
    case.name: case
    for family in FAMILIES
    for case in importlib.import_module(f"tests.{family}.contract_cases").CASES
}

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
MARKED = [
    pytest.param(name, marks=[pytest.mark.slow] * case.slow + [pytest.mark.ci] * case.ci)
    for name, case in CASES.items()
]
every_case = pytest.mark.parametrize("name", MARKED)
every_map_case = pytest.mark.parametrize(
    "name", [each for each in MARKED if CASES[each.values[0]].em_is_map]
)
every_engine = pytest.mark.parametrize("method", ENGINES)


def fit_case(name, method, **options):
    case = CASES[name]
    return case.model.fit(
        case.data(), method=method, **case.inputs(), **(case.options.get(method, {}) | options)
    )


fitted = functools.cache(fit_case)


def compared(name):
    return CASES[name].compared or list(fitted(name, "em").params)


def test_every_public_model_has_a_case():
    public = {
        item for item in vars(ppl).values() if isinstance(item, type) and issubclass(item, Model)
    }
    assert public == {type(case.model) for case in CASES.values()}


@every_engine
@every_case
def test_the_fit_is_complete(name, method):
    fit = fitted(name, method)
    assert fit.converged, fit.diagnose()
    assert dict(fit.params.sizes) == dict(fitted(name, "em").params.sizes)
    for values in fit.params.values():
        assert type(values.data) is np.ndarray
        assert values.dtype == np.float64
        assert np.isfinite(values).all()
    assert fit.aic == pytest.approx(2 * fit.n_parameters - 2 * fit.log_likelihood)
    assert fit.bic == pytest.approx(
        np.log(fit.n_observations) * fit.n_parameters - 2 * fit.log_likelihood
    )
    case = CASES[name]
    assert fit.score(case.as_new(case.data()), **case.inputs()) == pytest.approx(
        fit.log_likelihood, rel=1e-9
    )
    assert type(fit.model).__name__ in repr(fit)
    assert "<table>" in fit._repr_html_()
    assert all(finding.message and finding.remedy for finding in fit.diagnose())
    if method in ("em", "map"):
        assert len(fit.history) == fit.n_iter
        assert not CASES[name].em_is_map or (np.diff(fit.history) >= 0).all()


@every_engine
@every_case
def test_the_draws_reach_arviz(name, method):
    fit = fitted(name, method)
    posterior, summary = fit.idata["posterior"], fit.summary()
    assert {"log_likelihood", "log_prior", "observed_data", "posterior_predictive"} <= set(
        fit.idata.children
    )
    assert posterior.attrs["draws"] == {"nuts": "mcmc", "svi": "variational"}.get(method, "laplace")
    assert all(values.dims[:2] == ("chain", "draw") for values in posterior.data_vars.values())
    assert (summary["sd"] > 0).all()
    assert ("r_hat" in summary) == (method == "nuts")
    # A point fit's sd is its standard error, which skewed draws do not reproduce exactly.
    column = "mean" if fit.draws is None else "sd"
    theirs = az.summary(fit.idata, kind="stats", round_to="none")[column]
    for entry, value in summary[column].items():
        # ArviZ repeats a shared entry under every label.
        copies = theirs[theirs.index.str.fullmatch(re.escape(entry).replace("shared", "[^,]+"))]
        assert len(copies), entry
        np.testing.assert_allclose(copies, value, rtol=1e-5, atol=1e-8, err_msg=entry)


@every_engine
@every_case
def test_a_saved_fit_comes_back_whole(name, method, tmp_path):
    fit = fitted(name, method)
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    assert type(loaded) is type(fit)
    assert loaded.params.identical(fit.params)
    assert loaded.idata["posterior"].to_dataset().identical(fit.idata["posterior"].to_dataset())
    assert repr(loaded) == repr(fit)
    np.testing.assert_array_equal(loaded.history, fit.history)


@pytest.mark.parametrize(
    "method",
    ["em", "map", *(pytest.param(name, marks=pytest.mark.slow) for name in ("svi", "nuts"))],
)
@every_case
def test_one_seed_repeats_exactly(name, method):
    assert fit_case(name, method).params.identical(fitted(name, method).params)


@pytest.mark.parametrize("method", ["em", "map"])
@every_case
def test_the_cap_is_not_convergence(name, method):
    with pytest.warns(ppl.FitWarning, match="cap of 2"):
        fit = fit_case(name, method, max_iter=2, tol=0, n_starts=1)
    assert (fit.converged, fit.n_iter, len(fit.history)) == (False, 2, 2)
    assert "Do not trust" in repr(fit)
    assert "not_converged" in fit.diagnose().codes


@every_map_case
def test_em_and_map_agree_across_seeds(name):
    for parameter in compared(name):
        np.testing.assert_allclose(
            fitted(name, "em").params[parameter],
            fitted(name, "map", seed=1).params[parameter],
            atol=1e-4,
        )


@pytest.mark.parametrize("method", ["em", "svi"])
@every_map_case
def test_approximations_agree_with_nuts(name, method):
    exact, approximate = (
        fitted(name, engine).summary(var_names=list(compared(name))) for engine in ("nuts", method)
    )
    assert ((approximate["mean"] - exact["mean"]).abs() / exact["sd"]).max() < 0.2
    assert (approximate["sd"] / exact["sd"] - 1).abs().max() < 0.2


@every_case
def test_unknown_choices_are_refused_with_the_valid_ones(name):
    with pytest.raises(ppl.DataError, match="Did you mean 'nuts'"):
        fit_case(name, "NUTS")
    with pytest.raises(ppl.DataError, match="Did you mean 'max_iter'"):
        fit_case(name, "em", maxiter=3)
