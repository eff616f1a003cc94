"""Design matrices: their values, their independence of other rows, and their limits."""

import tracemalloc

import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl
from ppl_models.core import codec
from ppl_models.regression.expansion import expand
from ppl_models.regression.formulas import Design
from ppl_models.regression.terms import parse


def rows(n=60, seed=0):
    rng = np.random.default_rng(seed)
    numbers = {name: rng.uniform(0.1, 1, n) for name in ("x", "a b", "a-b", "a_b", "scale", "y")}
    groups = {"g": np.resize(list("uvw"), n), "k": np.resize([1.0, 2, 2, 4], n)}
    return pd.DataFrame(numbers | groups | {"id": np.arange(n) // 3})


ROWS = rows()


def raw(design, frame):
    return design.raw_columns(frame)[0].T


def random_formula(rng):
    """Stateful calls that repeat, nest and are spelt in several ways."""
    used = []

    def pick(*options):
        return options[rng.integers(len(options))]

    def number(depth):
        if used and rng.random() < 0.35:
            return pick(*used).replace("(", pick("(", "( "))
        if not depth:
            return pick("x", "`x`", "`a b`", "`a-b`", "a_b", "scale", "C(k)")
        shape = pick(
            *("center({})", "scale({})", "standardize({})", "scale({}, ddof=0)", "np.tanh({})"),
            *("({} * {})", "({} + 2 * {})", "np.where(g == 'u', {}, {})"),
        )
        used.append(shape.format(number(depth - 1), number(depth - 1)))
        return used[-1]

    def factor():
        return pick(
            *("I({})", "I({0} * {0})", "poly({} + x, 2)", "I(poly({0} + x, 2) * poly({0} + x, 2))"),
            *("bs({} + x, df=4)", "cr({} + x, df=3)", "cc({} + x, df=3)", "cs({} + x, df=3)"),
            *("center(bs({} + x, df=4))", "C(center({0}) > center({0}) ** 2)", "I(C({} > 0.3))"),
            "C(g, Sum):I({})",
        ).format(number(rng.integers(1, 4)))

    return " + ".join(factor() for _ in range(rng.integers(1, 4)))


@pytest.mark.parametrize("seed", range(40))
def test_a_row_is_coded_the_same_whatever_rows_come_with_it(seed):
    rng = np.random.default_rng(seed)
    design, arrays = Design.learn(random_formula(rng), ROWS), []
    loaded, whole = codec.decode(codec.encode(design, arrays), arrays), design.matrix(ROWS)
    for chosen in ([7], [3, 3], rng.permutation(len(ROWS))[:9]):
        np.testing.assert_allclose(loaded.matrix(ROWS.iloc[chosen]), whole[chosen], atol=1e-9)


@pytest.mark.parametrize(
    "formula",
    [
        "x * g + C(k):y + 2:a_b",
        "0 + bs(x, df=5, include_intercept=True):g + cr(y, df=3, constraints='center')",
        "poly(x, 3) + poly(y, 2, raw=True) + cc(a_b, df=3) + {x ** 2 - np.pi}",
        "C(g, Treatment('v')) + C(k, contr.helmert) + I((x > 0.5) & (g != 'u'))",
        "C(g, [[1, 0], [0, 1], [-1, -1]]) + C(k, levels=[4, 2, 1]) + scale(log(`a b`))",
        "(x + g + y + C(k))**3 - x:y + g/a_b + np.clip(x, 0.2, a_max=0.8)",
    ],
)
def test_the_matrix_is_formulaics(formula):
    design, theirs = (
        Design.learn(formula, ROWS),
        formulaic.model_matrix(formula, ROWS.drop(columns="scale")),
    )
    assert design.terms == tuple(theirs.columns)
    np.testing.assert_allclose(raw(design, ROWS), theirs, atol=1e-12)


@pytest.mark.parametrize("formula", ["(a+b+c)**7", "(d+a:b+c+b)^3", "(a+b)*(c+a):(d+b)", "a/b*c"])
def test_terms_come_in_formulaics_order(formula):
    assert list(map(str, expand(formula))) == list(map(str, formulaic.Formula(formula)))


def test_columns_whose_names_differ_only_in_punctuation_learn_apart():
    names, new = ["a b", "a-b", "a_b"], rows(5, seed=1)
    design = Design.learn("0 + center(`a b`) + center(`a-b`) + center(a_b)", ROWS)
    np.testing.assert_allclose(raw(design, new), new[names] - ROWS[names].mean())


@pytest.mark.parametrize("name", ["t", "class", "it's", "a", "2 (m)"])
def test_any_name_works_in_backticks(name):
    frame = ROWS.assign(**{name: ROWS["x"], f"{name} 2": ROWS["y"]})
    design = Design.learn(f"0 + I(`{name} 2` * center(`{name}`))", frame)
    np.testing.assert_allclose(raw(design, frame)[:, 0], ROWS["y"] * (ROWS["x"] - ROWS["x"].mean()))


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("on_dask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_formula_of_a_model_keeps_what_it_learnt(on_dask):
    square, frame = "I(center(x) * center(x))", ROWS.assign(x=ROWS["x"][ROWS["id"]].to_numpy())
    model = ppl.HMM(
        2,
        {"y": ppl.Emission("normal", loc=square)},
        initial=square,
        transition=square,
        sequence="id",
    )
    if on_dask:
        fit = model.fit(dd.from_pandas(frame, npartitions=2), n_starts=1, max_iter=2)
        designs = fit.problem.template.encoding.designs
    else:
        designs = model.bind(frame).encoding.designs
    assert len(designs) == 3
    for design in designs.values():
        found = raw(design, pd.DataFrame({"x": [0.9, 0.1]}))[:, 1]
        np.testing.assert_allclose(found, (np.array([0.9, 0.1]) - frame["x"].mean()) ** 2)


@pytest.mark.parametrize("name", ["Sum", "Helmert", "Diff", "Poly", "Treatment"])
def test_every_spelling_of_a_contrast_works(name):
    wanted = formulaic.model_matrix(f"C(g, contr.{name.lower()})", ROWS)
    for spelling in (name, f"{name}()", f"contrasts={name}", f"contr.{name.lower()}"):
        np.testing.assert_allclose(raw(Design.learn(f"C(g, {spelling})", ROWS), ROWS), wanted)
    assert Design.learn(f"log({name})", ROWS.assign(**{name: 2})).terms[1] == f"log({name})"


@pytest.mark.parametrize(
    "formula",
    [
        *("C(g, Treatment('z'))", "C(g, 3)", "C(g, 'sum')", "C(g, [[1]])", "C()", "Sum()"),
        *("C(g, levels=['u'])", "C(poly(x, 2))", "log(g)", "I('a')", "I(None) + I(1)", "I(x * 1j)"),
        *("poly(x, 1.5)", "poly(x, 'a')", "bs(x, df=1)", "bs(x, size=3)", "I(1 / 0)", "x**y"),
        *("I(x * (x @ x))", "I(x * (0 in x))", "scale(x, center=y)", "np.where(x)", "log(x, y)"),
        *(
            "I(poly(x, 1) * np.where(x, 1, 2))",
            "I([x, y])",
            "x**0",
            "x +",
            "(x",
            ".",
            "x**()",
        ),
    ],
)
def test_a_formula_that_cannot_work_is_a_data_error(formula):
    with pytest.raises(ppl.DataError, match="the formula"):
        Design.learn(formula, ROWS)


def test_an_unseen_level_of_an_expression_is_named():
    design = Design.learn("C(k * 2, Sum)", ROWS)
    with pytest.raises(ppl.DataError, match=r"has not seen at row 'new' \(6"):
        design.matrix(pd.DataFrame({"k": [3]}, ["new"]))


MANY = [f"v{i}" for i in range(30)]


@pytest.mark.parametrize(
    "formula",
    [
        *(
            "C(x)",
            "C(x * 2, Poly)",
            "C(k):C(j)",
            "C(k) + C(j)",
            "C(k):poly(x, 3)",
            "poly(x, 10**6)",
        ),
        *("bs(x, df=10**7)", "bs(x, degree=10**5)", "cr(x, 10**7)", "poly(poly(x, 30), 30, True)"),
        *("I(x * 9**9**9)", "I(1 << 10**11)", "I('a' * 10**10)", "I([1] * 10**10)"),
        *(f"({'+'.join(MANY)})**20", "*".join(MANY), ":".join(f"C(x > {i})" for i in range(30))),
    ],
    ids=lambda formula: formula[:24],
)
def test_a_huge_design_is_refused_before_it_is_made(formula):
    n = np.arange(40_000)
    frame = pd.DataFrame({"x": n / 7, "k": n % 400, "j": n % 397})
    tracemalloc.start()
    try:
        with pytest.raises(ppl.DataError, match=r"the limit is 500|too large|text or a list"):
            Design.learn(formula, frame)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_design_of_exactly_the_limit_is_made():
    frame = pd.DataFrame({"k": np.arange(500) % 20, "j": np.arange(500) // 20})
    assert len(Design.learn("C(k) * C(j)", frame).terms) == 500
    assert len(expand("(a + b)**1000000")) == 4


def test_long_lags_work_and_others_state_the_limit():
    assert parse("lag(y, 365) + `lag(z, 0)`").lags == {"lag(y, 365)": ("y", 365)}
    for formula in ("lag(y, 0)", "lag(y, -1)", "lag(y, 1.5)", "lag(y, 1001)", "lag(log(y))"):
        with pytest.raises(ppl.DataError, match="whole number from 1 to 1000"):
            parse(formula)
