"""``run_mlstm_vi`` against its manual page, and against the faults of the R package."""

import numpy as np
import pytest
from scipy import stats

import ppl_models as ppl
from ppl_models.ports import run_mlstm_vi
from tests.topics.helpers import CORPUS, PLANTED, Y, matching

CELLS = CORPUS.counts.tocoo()
COUNT = np.column_stack([*CELLS.coords, CELLS.data])
TRUTH = PLANTED.truth.values


def run(count=COUNT, y=Y, **options):
    given = {"K": 3, "alpha": 0.3, "beta": 0.2, "mu": np.zeros(3), "upsilon": 5, "Omega": np.eye(3)}
    return run_mlstm_vi(count, np.asarray(y), **(given | {"seed": 1, "verbose": False} | options))


def test_the_fields_are_consistent_with_missing_responses():
    result = run()
    assert (200, 30, 3, 2, len(COUNT)) == (result.D, result.V, result.K, result.J, result.NZ)
    np.testing.assert_allclose(result.nd.sum(1), result.ndsum)
    np.testing.assert_allclose(result.nd.sum(0), result.nwsum)
    np.testing.assert_allclose(result.phi, ((result.nw + 0.2) / (result.nwsum[:, None] + 6)).T)
    np.testing.assert_allclose(result.theta, (result.nd + 0.3) / (result.ndsum[:, None] + 0.9))
    np.testing.assert_allclose(result.Lambda_E @ result.IW_Omega_hat, 7 * np.eye(3), atol=1e-9)
    np.testing.assert_allclose(
        result.IW_Omega_hat, np.eye(3) + result.eta @ result.eta.T, atol=0.02
    )
    assert result.IW_upsilon_hat == 7
    assert 50 <= result.n_iter == len(result.elbo_trace) == len(result.label_loglik_trace) < 200
    errors = Y.to_numpy() - result.nd / result.ndsum[:, None] @ result.eta
    plugged_in = np.nansum(stats.norm(0, np.sqrt(result.sigma2)).logpdf(errors))
    # Held out, a document's topics have not been drawn towards its responses.
    assert 0 < plugged_in - result.label_loglik < 0.2 * Y.count().sum()
    order = matching(TRUTH["topics"], result.phi.T)
    np.testing.assert_allclose(result.eta[order], TRUTH["coef"], atol=0.25)
    np.testing.assert_array_equal(result.fit.params["coef"], result.eta)


def held_out_zbar(result):
    """Each document's zbar from its words alone, under topics that lack its own tokens."""
    counts = CORPUS.counts.toarray()[..., None]
    own = result.theta[:, None] * result.phi
    own *= counts / own.sum(2, keepdims=True)
    topics, zbar = (result.nw.T - own + 0.2).clip(0.2) / (result.nwsum + 6), result.theta
    squares = np.zeros((200, 1, 3))
    for _ in range(200):
        weights = (zbar * result.ndsum[:, None] + 0.3)[:, None]
        own = weights * topics / (weights * topics).sum(2, keepdims=True)
        others = np.minimum(weights - own, weights / (1 + own / (0.3 + squares))).clip(0.3)
        shares = others * topics / (others * topics).sum(2, keepdims=True)
        squares = (counts * shares**2).sum(1, keepdims=True)
        zbar = (counts * shares).sum(1) / result.ndsum[:, None]
    return zbar


def test_eta_solves_the_ridge_on_held_out_documents_with_the_learnt_precision():
    mu = np.array([1.0, 0, -1])
    result = run(mu=mu, Omega=0.01 * np.eye(3), tol_elbo=1e-8, max_iter=999)
    seen, variance = Y["y0"].notna().to_numpy(), result.sigma2[0]
    zbar = held_out_zbar(result)[seen]

    def error(precision):
        pull = zbar.T @ Y["y0"][seen] / variance + precision @ mu
        solved = np.linalg.solve(zbar.T @ zbar / variance + precision, pull)
        return np.abs(solved - result.eta[:, 0]).max()

    assert error(result.Lambda_E) < 0.02 < 0.05 < error(500 * np.eye(3))
    weighted = run(mu=mu, Omega=0.01 * np.eye(3), exact_second_moment=True)
    assert 1e-4 < np.abs(weighted.eta - result.eta).max() < 0.03


def test_row_order_and_the_arguments_that_tuned_cpp_change_nothing():
    shuffled = np.random.default_rng(0).permutation(COUNT)
    np.testing.assert_array_equal(run(shuffled, tau=1, chunk=7).eta, run().eta)


def test_sigma_can_be_held():
    np.testing.assert_allclose(run(update_sigma=False, sigma2_init=[0.5, 2]).sigma2, [0.5, 2])
    np.testing.assert_allclose(run(update_sigma=False).sigma2, Y.var(), rtol=0.4)
    np.testing.assert_allclose(run(sigma2_init=5).sigma2, 0.09, atol=0.03)


def test_phi_sets_the_number_and_order_of_topics():
    result = run(K=9, phi=7 * TRUTH["topics"][::-1].T + 1e-3)
    assert matching(TRUTH["topics"], result.phi.T).tolist() == [2, 1, 0]
    with pytest.raises(ppl.DataError, match="Give K"):
        run(K=None)


def test_sweeps_are_printed_and_bounded(capsys):
    with pytest.warns(ppl.FitWarning, match="cap of 4"):
        assert run(max_iter=4, verbose=True).n_iter == 4
    assert capsys.readouterr().out.count("ELBO") == 4
    assert run(min_iter=120).n_iter == 120
