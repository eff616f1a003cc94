"""Choosing among covariance structures and sizes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import entr
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from ppl_models.core.parameters import log_prior
from ppl_models.execution import runtime
from ppl_models.mixture.parameters import covariance_matrices
from ppl_models.observations.multivariate_normal.structures import CODES
from tests.mixture import oracle
from tests.mixture.structure_oracle import assert_has_structure, planted, rows

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
slow, ci = pytest.mark.slow, pytest.mark.ci


def clusters(code, n_rows=150, count=2):
    rng = np.random.default_rng(4)
    return rows(planted(code, count, 2, rng), n_rows, rng)[0] * [1, 3] + 50


def matrices(fit):
    return covariance_matrices(fit.values, fit.model.structure)


@slow
@ci
@pytest.mark.parametrize("priors", ["weak", "flat"])
def test_one_program_fits_every_structure_and_size(priors, x64, monkeypatch):
    y, programs = clusters("VVV", 60), []

    class Counted(runtime.Executable):
        def __init__(self, *arguments):
            programs.append(self)
            super().__init__(*arguments)

    monkeypatch.setattr(runtime, "Executable", Counted)
    chosen = ppl.GaussianMixture.select(y, [1, 2, 3], priors=priors)
    assert len(programs) <= 1
    assert chosen.table["bic"].unstack().shape == (14, 3)
    assert chosen.best is chosen.fits[chosen.table.query("trustworthy")["bic"].idxmin()]
    for code in CODES:
        fit = chosen.fits[code, 2]
        assert fit.converged
        assert np.diff(fit.history).min() > -1e-9
        assert_has_structure(matrices(fit), code)
        density, shares, _ = oracle.posterior(fit.values | {"covariance": matrices(fit)}, y)
        assert fit.log_likelihood == pytest.approx(density.sum(), abs=1e-7)
        assert fit.icl == pytest.approx(fit.bic + 2 * entr(shares).sum())
        prior = float(log_prior(fit.problem.parameters, fit.values))
        assert fit.history[-1] == pytest.approx(fit.log_likelihood + prior, abs=1e-7), code

    ax = chosen.plot()
    assert len(ax.lines) == 14
    assert ax.yaxis_inverted()
    code = chosen.best.model.covariance
    np.testing.assert_allclose(ax.lines[0].get_ydata(), chosen.table["bic_diff"][code].sort_index())


@slow
def test_a_selected_fit_is_the_models_own_fit(tmp_path):
    y = pd.DataFrame(clusters("VEV"), columns=["b", "a"])
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    chosen = ppl.GaussianMixture.select(y, 2, ["VII", "tied", "EVE", "VEV"], weights=weights)
    for fit in chosen.fits.values():
        alone = fit.model.fit(y, weights=weights)
        for name, value in alone.values.items():
            np.testing.assert_allclose(fit.values[name], value, rtol=1e-3, atol=1e-4)
    chosen.best.save(tmp_path / "fit")
    assert ppl.load(tmp_path / "fit").bic == chosen.best.bic


@slow
def test_one_column_has_two_structures():
    y = np.random.default_rng(0).normal([0, 9], [1, 3], (150, 2)).ravel()
    chosen = ppl.GaussianMixture.select(y, range(1, 4))
    assert (len(chosen.table), chosen.table.index[0]) == (6, ("V", 2))


@slow
@pytest.mark.parametrize("change", [np.round, lambda y: y * [1, 0]], ids=["rounded", "constant"])
def test_columns_on_their_floor_score_what_the_table_says(change):
    y = change(clusters("VVV") / [2.5, 1])
    for fit in ppl.GaussianMixture.select(y, [1, 2, 4]).fits.values():
        density = oracle.posterior(fit.values | {"covariance": matrices(fit)}, y)[0]
        assert fit.log_likelihood == pytest.approx(density.sum(), abs=1e-6), fit.model.title
        own = fit.problem.parameters["covariance"]
        assert np.isfinite(own.unconstrain(fit.values["covariance"])).all()
        assert fit.converged, fit.model.title


def published(shared, name):
    frame, reference = shared.data(f"{name}.csv"), shared.reference("published")["mclust 6.1.1"]
    classes = frame.filter(["class", "Status", "Species"])
    frame = frame.drop(columns=classes.columns)
    frame = (frame - frame.mean()) / frame.std() if name == "wine" else frame
    return frame, classes.squeeze(axis=1), reference[name]


@slow
@ci
@pytest.mark.parametrize("name", ["faithful", "iris", "diabetes", "banknote", "wine"])
def test_every_structure_matches_or_beats_mclust(name, shared):
    frame, _, reference = published(shared, name)
    theirs = pd.DataFrame(reference["three_components"])
    ours = ppl.GaussianMixture.select(frame, 3, priors="flat", seed=5).table.droplevel(1)
    assert ours["trustworthy"].all()
    assert ours["n_parameters"].to_dict() == theirs["n_parameters"].to_dict()
    assert (ours["log_likelihood"] - theirs["log_likelihood"]).min() > -1e-3


@slow
@ci
@pytest.mark.parametrize("code", ["EEE", "VEE"])
def test_single_rows_do_not_hold_a_fit_of_wine_back(code, shared):
    frame, _, reference = published(shared, "wine")
    for seed in range(2):
        fit = ppl.GaussianMixture(3, code, priors="flat").fit(frame, seed=seed)
        assert fit.log_likelihood > reference["three_components"]["log_likelihood"][code]


@slow
@ci
@pytest.mark.parametrize("name", ["faithful", "diabetes", "banknote", "wine"])
def test_bic_chooses_as_well_as_mclust(name, shared):
    frame, classes, reference = published(shared, name)
    best = ppl.GaussianMixture.select(frame, range(1, 4 if name == "wine" else 10)).best
    assert (
        best.bic <= reference["bic"]
        or round(adjusted_rand_score(classes, best.predict()), 8) >= reference["ari"]
    )
