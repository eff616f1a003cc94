"""A formula for each move, in discrete and in continuous time."""

import numpy as np
import pytest

import ppl_models as ppl
from tests.hmm import multistate
from tests.hmm.multistate import ILLNESS_DEATH, NAN, STATES

MOVES = {("well", "ill"): "x", ("ill", "dead"): "site"}


def frame():
    rows = multistate.visits(300, 6)
    return rows.assign(site=np.array(["a", "b"])[rows["arm"]], seen="well")


def model(transition, *, timed=False, **options):
    name, zeros = (
        ("rate", ILLNESS_DEATH) if timed else ("transition", [*ILLNESS_DEATH[:2], [0, 0, 1]])
    )
    options = {
        "time" if timed else "order": "years",
        "fixed": {"initial": [1, 0, 0], name: zeros},
    } | options
    options |= {} if timed else {"gaps": "ignore"}
    return ppl.HMM(STATES, {}, known="seen", sequence="id", transition=transition, **options)


def free(model, name):
    bound = model.bind(frame())
    return bound.layout.entries(name, bound.parameters[name].varies)


@pytest.mark.parametrize("stem", ["transition", "rate"])
def test_a_move_has_only_its_own_terms(stem):
    moves = MOVES | {("ill", "well"): "0 + x:arm"}
    assert free(model(moves, timed=stem == "rate"), f"{stem}_coef") == [
        f"{stem}_coef[{entry}]"
        for entry in (
            "well, Intercept, ill",
            "well, Intercept, dead",
            "well, x, ill",
            "ill, Intercept, dead",
            "ill, site[T.b], dead",
            "ill, x:arm, well",
        )
    ]


@pytest.mark.parametrize("stem", ["transition", "rate"])
def test_smooths_and_random_effects_keep_to_their_moves(stem):
    moves = {("well", "ill"): "s(x)", ("ill", "well"): "(x | id)", ("ill", "dead"): "(1 | id)"}
    own = model(moves, timed=stem == "rate")
    assert free(own, f"{stem}_smooth_sd") == [f"{stem}_smooth_sd[well, ill, s(x)]"]
    assert free(own, f"{stem}_sd") == [f"{stem}_sd[ill, well]", f"{stem}_sd[ill, dead]"]
    assert free(own, f"{stem}_slope_sd") == [f"{stem}_slope_sd[ill, well, x]"]


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ({"well": "x"}, "keys of transition= are moves"),
        ({("well", "il"): "x"}, "Did you mean 'ill'"),
        ({("well", "well"): "x"}, "is no move"),
        ({("well", "ill"): 3}, "A formula is text"),
        ({("dead", "well"): "x"}, "nothing to estimate"),
        ({("well", "ill"): "0 + site"}, "needs the term '1' too"),
        ({("well", "ill"): "site:x", ("ill", "well"): "x"}, "needs the term 'x' too"),
        ({("well", "ill"): "(1 | id)", ("ill", "well"): "(1 | arm)"}, "the same column"),
    ],
)
def test_refusals(moves, message):
    with pytest.raises(ppl.DataError, match=message):
        model(moves).prepare(frame())


def test_known_coefficients_must_keep_to_the_formulas():
    with pytest.raises(ppl.DataError, match="disagrees"):
        model(MOVES).with_params(frame(), transition_coef=0.5)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("stem", ["transition", "rate"])
def test_the_fit_is_that_of_one_formula_with_zeros(stem, tmp_path):
    coef, name = np.zeros((3, 3, 3)), f"{stem}_coef"
    coef[0, :2, 1], coef[0, 0, 2], coef[1, 0, 0], coef[1, ::2, 2] = [-1, 0.8], -3, -1.5, [-1.5, 1]
    each = model(MOVES, timed=stem == "rate", priors="flat")
    data = each.with_params(frame(), **{name: coef}).simulate()
    fixed = each.fixed | {name: np.where(coef == 0, 0, NAN)}
    fit = each.fit(data)
    same = model("x + site", timed=stem == "rate", priors="flat", fixed=fixed).fit(data)
    np.testing.assert_allclose(fit.values[name], same.values[name], atol=1e-6)
    table = fit.summary()
    assert fit.n_parameters == len(table) == 6
    assert (np.abs(table["estimate"] - coef[coef != 0]) < 3 * table["sd"]).all()
    fit.save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").model.transition == MOVES
