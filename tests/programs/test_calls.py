"""What `ppl.infer` refuses, what it compiles, and how its fits are saved."""

import pickle
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate

import ppl_models as ppl
from tests.programs import textbook as book

Y = np.random.default_rng(0).normal(np.tile([0.0, 5.0, 5.0], 10))


def unmarked(in_scan):
    loc = book.normals("loc", 5, 2)

    def row(_, y):
        numpyro.sample("y", dist.Normal(loc[numpyro.sample("z", dist.Bernoulli(0.5))]), obs=y)
        return None, None

    return scan(row, None, Y) if in_scan else row(None, Y)


@config_enumerate
def misused(how):
    loc = book.normals("loc", 5, 2)
    if how == "no plate":
        numpyro.sample("z", dist.Bernoulli(np.full(3, 0.5)))
    if how == "endless":
        numpyro.sample("z", dist.Poisson(2.0), infer={"enumerate": "parallel"})
    with numpyro.plate("row", 3):
        z = numpyro.sample("z", dist.Bernoulli(0.5))
    if how == "summed":
        return numpyro.sample("y", dist.Normal(loc[z].sum()), obs=1.0)
    with numpyro.plate("other", 5):
        numpyro.sample("y", dist.Normal(loc[z[np.array([0, 0, 1, 2, 2])]]), obs=Y[:5])


@config_enumerate
def after_the_scan():
    moves = book.simplexes("moves", 2, 2)
    step = lambda z, _: (numpyro.sample("z", dist.Categorical(moves[z])), None)  # noqa: E731
    numpyro.sample("y", dist.Normal(scan(step, 0, None, length=4)[0]), obs=1.0)


@config_enumerate
def coupled():
    moves = book.simplexes("moves", 2, 2, 2)

    def step(previous, _):
        weather = numpyro.sample("weather", dist.Categorical(moves[0][previous[0]]))
        with numpyro.plate("bird", 3):
            z = numpyro.sample("z", dist.Categorical(moves[weather, previous[1]]))
        return (weather, z), None

    scan(step, (0, 0), None, length=4)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (partial(unmarked, False), r"""'z' is discrete.*"z", \.\.\., infer=\{"enumerate": "par"""),
        (partial(unmarked, True), "not marked for enumeration.*config_enumerate"),
        (partial(misused, "no plate"), r'numpyro.plate\("row", 3, dim=-1\)'),
        (partial(misused, "endless"), "cannot be listed"),
        (partial(misused, "summed"), "'y' cannot be enumerated"),
        (partial(misused, "indexed"), "'y' cannot be enumerated"),
        (coupled, "'weather', 'z' cannot be summed out"),
        (after_the_scan, "from outside its scan"),
        (partial(book.second_order_hmm, Y, history=1), "pass history=2"),
    ],
)
def test_a_program_that_cannot_be_summed_is_refused_with_the_fix(program, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.infer(program)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"lok": 0}, "Did you mean 'loc'"),
        ({"loc": 1}, r"whose shape is \(2,\)"),
        ("loc", "must map sites"),
        ({"loc": 0}, "changes the likelihood"),
    ],
)
def test_wrong_labels_are_refused(labels, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.infer(book.coin_mixture, Y, labels=labels)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_an_unmasked_nan_is_named():
    with pytest.raises(ppl.DataError, match="'y' holds NaN: put it under handlers"):
        ppl.infer(book.coin_mixture, np.r_[np.nan, Y[1:]], method="map")


@pytest.mark.slow
def test_a_discrete_site_need_not_be_a_label():
    counts = np.random.default_rng(0).binomial(np.tile([[2], [7], [4], [5]], (10, 6)), 0.7)

    @config_enumerate
    def abundance():
        share, seen = (numpyro.sample(name, dist.Beta(1, 1)) for name in ("share", "seen"))
        with numpyro.plate("site", 40, dim=-2):
            n = numpyro.sample("n", dist.Binomial(15, share))
            with numpyro.plate("visit", 6):
                numpyro.sample("counts", dist.Binomial(n, seen), obs=counts)

    fit = ppl.infer(abundance, method="map")
    assert fit.values["seen"] == pytest.approx(0.7, abs=0.08) and not fit.label_axes
    assert (fit.decode("n") >= counts.max(1, keepdims=True)).all()


def test_a_program_may_have_its_own_argument_called_labels():
    def program(labels):
        book.coin_mixture(labels)

    fit = ppl.infer(program, labels=Y, method="map")
    assert fit.decode().tolist() == [0, 1, 1] * 10
    with pytest.raises(ppl.DataError, match="Unknown hidden site 'y'"):
        fit.decode("y")


def closed_over(y):
    def program():
        # The prior is worked out in NumPy, from the data.
        numpyro.sample("centre", dist.Normal(y.mean(), y.std()))
        book.hmm(jnp.asarray(y))

    return program


@pytest.mark.slow
@pytest.mark.parametrize("method", [pytest.param("map", marks=pytest.mark.ci), "svi", "nuts"])
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_other_data_of_the_same_shape_compiles_nothing(method, compilations):
    def centre(y):
        fit = ppl.infer(closed_over(y), method=method)
        fit.decode("z"), fit.probabilities("z"), fit.log_likelihood
        return float(fit.values["centre"]), fit.values["loc"].mean()

    first = centre(Y)
    compilations.clear()
    assert np.subtract(centre(Y[::-1] + 3), first) == pytest.approx([3, 3], abs=0.4)
    assert compilations == []


@pytest.mark.slow
def test_map_converges_where_a_probability_runs_to_zero():
    fit = ppl.infer(book.hmm, Y, method="map")
    assert fit.converged and fit.values["transition"][0, 0] < 1e-9


@pytest.mark.slow
def test_numpyro_is_left_as_it_was():
    import funsor

    watched = [numpyro.plate, numpyro.contrib.funsor.infer_util, funsor.sum_product]
    before = [dict(vars(part)) for part in watched]
    ppl.infer(book.hmm, Y, method="map").decode("z")
    assert [dict(vars(part)) for part in watched] == before


@pytest.mark.slow
@pytest.mark.parametrize("method", [pytest.param("nuts", marks=pytest.mark.ci), "map"])
def test_a_saved_fit_has_its_draws_and_with_its_program_the_rest(method, tmp_path):
    fit, path = ppl.infer(book.coin_mixture, y=jnp.asarray(Y), method=method), tmp_path / "fit.nc"
    fit.save(path)
    bare = ppl.load(path)
    assert bare.params.equals(fit.params) and bare.bic == pytest.approx(fit.bic)
    assert bare.diagnose().codes == fit.diagnose().codes and "coin_mixture" in repr(bare)
    if method == "nuts":
        assert bare.summary().equals(fit.summary())
        assert fit.plot_alignment()[0].get_ylabel() == "loc"
        assert bare.idata.posterior.equals(fit.idata.posterior)
    for call in (bare.decode, bare.loo, bare.posterior_predictive):
        with pytest.raises(ppl.DataError, match="program=your_program"):
            call()
    bare.save(path)
    for whole in (
        ppl.load(path, program=book.coin_mixture),
        ppl.load(path, program=lambda: book.coin_mixture(jnp.asarray(Y))),
        pickle.loads(pickle.dumps(fit)),
    ):
        np.testing.assert_allclose(whole.probabilities("z"), fit.probabilities("z"), atol=1e-7)
        assert whole.loo().elpd == pytest.approx(fit.loo().elpd)
        np.testing.assert_allclose(whole.summary(), fit.summary(), 1e-5)
    for other in (book.coin_mixture, book.normal_mixture):
        with pytest.raises(ppl.DataError, match="not the program, or not the data"):
            ppl.load(path, Y + 1, program=other)


class Rows(NamedTuple):
    y: jax.Array


def test_arguments_that_a_file_cannot_hold_are_asked_for(tmp_path):
    def program(rows):
        book.coin_mixture(rows.y)

    fit = ppl.infer(program, Rows(Y), method="map")
    fit.save(tmp_path / "fit.nc")
    with pytest.raises(ppl.DataError, match=r"ppl.load\(path, data, program="):
        ppl.load(tmp_path / "fit.nc", program=program)
    assert (ppl.load(tmp_path / "fit.nc", Rows(Y), program=program).decode() == fit.decode()).all()
