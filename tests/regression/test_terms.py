"""Smooths and random slopes as formulas, bases and priors. Nothing here is fitted."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.interpolate import make_smoothing_spline

import ppl_models as ppl
from ppl_models.inference.smoothing.evidence import Evidence
from ppl_models.regression.formulas import Design
from ppl_models.regression.subjects import correlated
from ppl_models.regression.terms import RandomTerms, parse

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.gamma(2, 1, 200), "g": RNG.choice(["a", "b"], 200), "s": 1.0})


def basis_of(formula, frame, new=None):
    design = Design.learn(formula, frame)
    return (design.matrix(frame if new is None else new) * design.scale)[:, design.is_basis]


def test_a_ridge_on_the_whole_basis_is_the_cubic_smoothing_spline():
    x = np.sort(RNG.uniform(2, 9, 15))
    y, frame = np.sin(x), pd.DataFrame({"x": x})
    basis, fine = basis_of("s(x, k=13)", frame), np.linspace(x[0], x[-1], 4001)
    between = basis_of("s(x, k=13)", frame, pd.DataFrame({"x": fine}))
    bends = np.diff(between, 2, 0) / (fine[1] - fine[0]) ** 2
    penalty = bends.T @ bends * (fine[1] - fine[0])
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(13), atol=2e-3)
    terms = np.column_stack([np.ones(15), x, basis])
    ridge = np.diag([0, 0, *[0.3 * penalty[0, 0]] * 13])
    fitted = terms @ np.linalg.solve(terms.T @ terms + ridge, terms.T @ y)
    np.testing.assert_allclose(fitted, make_smoothing_spline(x, y, lam=0.3)(x), atol=1e-4)


def test_a_smooth_goes_on_in_a_straight_line_and_ignores_units():
    far = basis_of("s(x)", FRAME, pd.DataFrame({"x": [20.0, 30, 1e6]}))
    np.testing.assert_allclose((far[2] - far[1]) / (1e6 - 30), (far[1] - far[0]) / 10, rtol=1e-8)
    for other in (FRAME["x"] * 1000, FRAME["x"] + 1e9):
        moved = basis_of("s(x)", FRAME.assign(x=other))
        np.testing.assert_allclose(moved, basis_of("s(x)", FRAME), atol=1e-4)


def test_a_cyclic_smooth_is_made_of_waves_that_join_up():
    hours = pd.DataFrame({"h": np.arange(24)})
    basis = basis_of("s(h, period=24)", hours)
    later = basis_of("s(h, period=24)", hours, hours - 72)
    np.testing.assert_allclose(later, basis, atol=1e-12)
    power = np.abs(np.fft.rfft(basis, axis=0)) ** 2
    assert power.argmax(0).tolist() == np.repeat(range(1, 11), 2).tolist()
    assert Design.learn("s(h, period=24)", hours).terms[1] == "s(h, period=24)[1]"


@pytest.mark.parametrize(
    ("formula", "plain", "n_basis"),
    [
        ("s(x)", ["Intercept", "x"], 20),
        ("x + s(x, k=4) + s", ["Intercept", "x", "s"], 4),
        ("0 + s(np.log(x))", ["np.log(x)"], 20),
        ("s(x / 2)", ["Intercept", "I(x / 2)"], 20),
        ("g + s(x):g", ["Intercept", "g[T.b]", "x:g[a]", "x:g[b]"], 40),
        ("s(np.floor(np.clip(x, 0, 2)))", None, 1),
    ],
)
def test_the_terms_of_a_smooth(formula, plain, n_basis):
    design = Design.learn(formula, FRAME)
    assert design.is_basis.sum() == n_basis
    assert plain in (None, np.compress(~design.is_basis, design.terms).tolist())


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("s(x, s)", "of one column"),
        ("s(x, by=g)", r"s\(x\):group"),
        ("s(x):s(s)", "only one"),
        ("I(2 * s(x))", "a smooth is"),
        ("s(g)", "numeric column"),
        ("s(x, k=10**6)", "from 1 to 100"),
        ("s(x, period=-1)", "positive number"),
        ("s(x, period=s)", "only the first argument"),
        ("s(x, _state=1)", "a smooth is"),
        ("s(open('x'))", "not allowed"),
        ("(open('x') | g)", "not allowed"),
        ("(s(x) | g)", "not its own smooth"),
        ("(x | g) + (1 | s)", "all for one column"),
        ("x:(1 | g)", "added to the other terms"),
        ("(x | g) + (0 + s | g)", "as one term"),
        ("(0 | g)", "as one term"),
    ],
)
def test_refusals_name_the_cause(formula, reason):
    with pytest.raises(ppl.DataError, match=reason):
        Design.learn(parse(formula).plain, FRAME)


@pytest.mark.parametrize(
    ("formula", "terms", "random"),
    [
        ("(1 | id)", ["Intercept"], RandomTerms(False, True)),
        ("(x | id)", ["Intercept", "x"], RandomTerms(False, True, ("x",), True)),
        ("(1 + x || id) + s", ["Intercept", "s", "x"], RandomTerms(False, True, ("x",))),
        ("(1 | id) + (0 + x | id)", ["Intercept", "x"], RandomTerms(False, True, ("x",))),
        ("0 + s + (x - 1 | id)", ["s", "x"], RandomTerms(False, False, ("x",))),
        (
            "I((x > 1) | (s > 1)) + (np.log(x) | id)",
            ["Intercept", "I((x > 1) | (s > 1))", "np.log(x)"],
            RandomTerms(False, True, ("np.log(x)",), True),
        ),
    ],
)
def test_the_terms_of_subjects(formula, terms, random):
    parsed = parse(formula)
    assert (parsed.subject, parsed.random) == ("id", random)
    assert list(Design.learn(parsed.plain, FRAME).terms) == terms


def test_partial_correlations_are_what_they_say():
    root = np.array(correlated(list(np.eye(3)), np.array([0.5, -0.3, 0.7])))
    matrix = root @ root.T
    precision = np.linalg.inv(matrix)
    np.testing.assert_allclose([*matrix.diagonal(), *matrix[0, 1:]], [1, 1, 1, 0.5, -0.3])
    assert -precision[1, 2] / np.sqrt(precision[1, 1] * precision[2, 2]) == pytest.approx(0.7)


def test_the_evidence_is_a_linear_models_marginal_likelihood():
    basis, y = RNG.normal(size=(30, 6)), RNG.normal(size=30)
    evidence, widths, tried = Evidence(basis.T @ basis, basis.T @ y), RNG.random(6), [0.01, 0.3, 5]
    exact = []
    for first in tried:
        sds = np.r_[widths[:3], widths[3:] * first / widths[3]]
        exact.append(stats.multivariate_normal.logpdf(y, cov=np.eye(30) + basis * sds**2 @ basis.T))
    along = evidence.along(widths, np.arange(3, 6), np.array(tried))
    np.testing.assert_allclose(np.diff(along), np.diff(exact))


def test_a_smooth_has_an_sd_wherever_it_has_free_coefficients():
    frame = FRAME.assign(y=RNG.normal(size=200), id=np.arange(200))
    fixed = np.full((3, 5, 3), np.nan)
    fixed[0, 2:, 1] = 0
    model = ppl.HMM(
        3,
        {"y": ppl.Emission("normal", loc="s(x, k=3) + s(id, k=2)", shared=["s(x, k=3)"])},
        transition="s(x, k=3)",
        fixed={"transition_coef": fixed},
    )
    parameters = model.bind(frame).parameters
    assert parameters["transition_smooth_sd"].sizes[..., 0].tolist() == [
        [0, 0, 3],
        [3, 0, 3],
        [3, 3, 0],
    ]
    # The shared smooth has one line, one set of coefficients and one sd.
    assert parameters["y_loc_coef"].size == 4 + 3 * 4
    sds = parameters["y_loc_smooth_sd"].constrain(np.arange(4.0))
    assert [len(set(column)) for column in sds.T] == [1, 3]
    first = ppl.HMM(3, "normal", initial="s(x)", sequence="id").bind(frame).parameters
    assert first["initial_smooth_sd"].sizes.tolist() == [40]


@given(
    period=st.sampled_from([7, 12, 24, 365.25]),
    length=st.integers(30, 800),
    first=st.sampled_from([-100, 0, 20_000]),
)
def test_a_cycle_has_one_basis_whether_or_not_its_times_are_wrapped(period, length, first):
    times = pd.DataFrame({"t": first + np.arange(length)})
    formula = f"s(t, period={period})"
    running, wrapped = basis_of(formula, times), basis_of(formula, times % period)
    np.testing.assert_allclose(running @ running.T, wrapped @ wrapped.T, atol=1e-6)
