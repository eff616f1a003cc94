"""However rows are cut into lanes and parts, the answers are those of one recursion."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models.execution import hardware
from ppl_models.execution.mapping import one_draw
from ppl_models.hmm import problem
from ppl_models.hmm.data import bound, stretches
from ppl_models.hmm.data.rows import SortedRows
from tests.hmm import oracle

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")

PATTERNS = {
    "left to right": np.eye(4) + np.eye(4, k=1),
    "any move onwards": np.triu(np.ones((4, 4))),
    "two chains": np.kron(np.eye(2), np.ones((2, 2))),
    "a first state that never recurs": [[0, 1, 1, 0], [0, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1]],
    "a period of two": np.kron(1 - np.eye(2), np.ones((2, 2))),
    "a ring, which forgets": np.eye(4) + np.roll(np.eye(4), 1, 1),
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in list(PATTERNS)[1:]]


def chain(rng, allowed, spread):
    """Values with these zeros, whose states are left about as seldom as a lane ends."""
    values = oracle.random_values(rng, 4, spread) | {"y_scale": np.ones(4)}
    weights = values["transition"] * allowed * (1 + 300 * np.eye(4))
    return values | {"transition": weights / weights.sum(1, keepdims=True)}


def drifting(rng, values, lengths):
    """Sequences that pass through the states' means in turn, with some rows missing."""
    data = [values["y_loc"][np.arange(n) * 4 // n] + rng.normal(size=n) for n in lengths]
    return [np.where(rng.random(len(y)) < 0.1, np.nan, y) for y in data]


def assert_exact(values, data, fit=None):
    fit = fit or ppl.HMM(len(values["initial"]), "normal").with_params(**values)
    exact = [oracle.recursions_of(values, y) for y in data]
    assert fit.score(data) == pytest.approx(sum(e.log_likelihood for e in exact), rel=1e-12)
    np.testing.assert_allclose(
        fit.state_probabilities(data), np.vstack([e.smoothed for e in exact]), atol=1e-9
    )
    for each, (_, path) in zip(exact, fit.decode(data).groupby(level=0), strict=True):
        assert each.score(path.to_numpy()) == pytest.approx(each.best_score, rel=1e-12)
    return fit, exact


def assert_same_em_step(model, values, data, exact):
    """Under flat priors, one step gives the averages under the oracle's probabilities."""
    fit = model.fit(data, init=values, max_iter=1, tol=0)
    y, weights = np.concatenate(data), np.vstack([e.smoothed for e in exact])
    weights, y = weights[~np.isnan(y)], y[~np.isnan(y)]
    moves = sum(e.moves for e in exact)
    np.testing.assert_allclose(fit.values["y_loc"], y @ weights / weights.sum(0), atol=1e-9)
    np.testing.assert_allclose(
        fit.values["transition"], moves / moves.sum(1, keepdims=True), atol=1e-9
    )
    return fit


def test_the_oracles_recursions_equal_its_enumeration():
    rng = np.random.default_rng(0)
    values, y = chain(rng, PATTERNS["left to right"], 1), rng.normal(size=6)
    paths, recursions = oracle.paths_of(values, y), oracle.recursions_of(values, y)
    assert recursions.log_likelihood == pytest.approx(paths.log_likelihood)
    assert recursions.best_score == pytest.approx(paths.scores.max())
    assert recursions.score(paths.viterbi) == pytest.approx(paths.scores.max())
    np.testing.assert_allclose(recursions.smoothed, paths.smoothed)
    np.testing.assert_allclose(recursions.moves, paths.moves.sum(0))


@pytest.mark.parametrize("name", ["left to right", *SLOW])
@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.integers(1, 120), max_size=4),
    spread=st.sampled_from([0.05, 2, 100]),
)
def test_chains_with_zeros_are_exact_across_lanes(name, seed, lengths, spread):
    rng = np.random.default_rng(seed)
    values = chain(rng, PATTERNS[name], spread)
    data = drifting(rng, values, rng.permutation([*lengths, rng.integers(400, 540)]))
    fit, _ = assert_exact(values, data)
    pattern = fit.bound.on(data).prepared_for(one_draw(values)).pattern
    assert pattern.is_joined == ("forgets" not in name)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.slow
def test_an_em_step_and_rows_left_out_with_fixed_zeros(name):
    rng, allowed = np.random.default_rng(1), np.array(PATTERNS[name])
    values = chain(rng, allowed, 0.3)
    data = drifting(rng, values, [300, 7, 600, 90])
    model = ppl.HMM(4, "normal", priors="flat", fixed={"transition": np.where(allowed, np.nan, 0)})
    exact = [oracle.recursions_of(values, y) for y in data]
    assert_same_em_step(model, values, data, exact)

    known = ppl.HMM(4, "normal").with_params(data, **values)
    pointwise = next(known.problem.checks("step").pointwise(one_draw(known.values)))
    observed = ~np.isnan(np.concatenate(data))
    np.testing.assert_allclose(
        next(iter(pointwise.values()))[0],
        np.concatenate([e.left_out for e in exact])[observed],
        atol=1e-9,
    )


@pytest.mark.slow
def test_long_lanes_of_paths_that_all_count_do_not_overflow():
    """Two chains whose states are alike: a lane's 1,200 steps have 2^1200 equally likely paths."""
    transition, y = PATTERNS["two chains"] / 2, np.random.default_rng(2).normal(size=150_000)
    values = {"initial": [0.1, 0.2, 0.3, 0.4], "y_loc": [0, 0, 0.003, 0.003], "y_scale": 1}
    fit = ppl.HMM(4, "normal").with_params(transition=transition, **values)
    each = oracle.normal(y, [0, 0.003], [1, 1]).sum(0) + np.log([0.3, 0.7])
    assert fit.score(y) == pytest.approx(np.logaddexp(*each), rel=1e-13)
    shares = fit.state_probabilities(y).to_numpy()[:, :2].sum(1)
    np.testing.assert_allclose(shares, np.exp(each[0] - np.logaddexp(*each)), atol=1e-8)


def test_an_outlier_that_only_an_unreachable_state_explains_leaves_later_rows_exact():
    rng = np.random.default_rng(3)
    values = chain(rng, PATTERNS["left to right"], 1) | {"initial": [0, 1, 0, 0]}
    values |= {"y_loc": np.array([0, 0, 0.5, 1]), "y_scale": np.array([1e9, 1, 1, 1])}
    y = np.append(1e9, np.repeat([0, 0.5, 1], 200) + rng.normal(size=600))
    ours = ppl.HMM(4, "normal").with_params(**values).state_probabilities(y)
    exact = oracle.recursions_of(values, np.append(np.nan, y[1:])).smoothed
    np.testing.assert_allclose(ours, exact, atol=1e-7)


@pytest.mark.slow
def test_a_row_that_a_chain_cannot_go_back_to_is_named():
    fit = ppl.HMM(2, "categorical").with_params(
        initial=[1, 0], transition=[[0.99, 0.01], [0, 1]], y_probs=np.eye(2)
    )
    y = np.repeat([0, 1, 0, 1], [300, 400, 1, 200])
    assert fit.score(y[:700]) == pytest.approx(299 * np.log(0.99) + np.log(0.01))
    assert fit.score(y) == -np.inf
    for query in (fit.decode, fit.state_probabilities):
        with pytest.raises(ppl.DataError, match="from row 700,"):
            query(y)


@pytest.mark.slow
def test_paths_drawn_from_a_chain_that_never_forgets_keep_to_it():
    rng = np.random.default_rng(4)
    values = chain(rng, PATTERNS["left to right"], 0.1)
    (y,) = drifting(rng, values, [900])
    fit = ppl.HMM(4, "normal").with_params(**values)
    paths = fit.sample_paths(y, 2000).to_numpy(int)
    assert set(np.diff(paths, axis=0).ravel()) == {0, 1}
    shares = np.eye(4)[paths].mean(1)
    np.testing.assert_allclose(shares, oracle.recursions_of(values, y).smoothed, atol=0.045)

    frame = pd.DataFrame({"y": y})
    paths = np.array([fit.simulate(frame, seed=i, states=True)["hidden_state"] for i in range(300)])
    assert set(np.diff(paths).ravel()) == {0, 1}
    unobserved = oracle.recursions_of(values, np.nan * y).smoothed
    np.testing.assert_allclose(np.eye(4)[paths].mean(0), unobserved, atol=0.1)


@pytest.fixture
def seams(monkeypatch):
    """Small stretches, of 8 lanes of up to 128 steps. Gives whether each pass's seams agreed."""
    sizes, agreed, agree = (
        hardware.CPU._replace(lanes=8, part_entries=64),
        [],
        stretches.StretchPass.agree,
    )
    monkeypatch.setattr(hardware, "CPU", sizes)
    monkeypatch.setattr(bound, "FEWEST_STEPS", 128)
    monkeypatch.setattr(bound.BoundSequences, "_part_rows", 1024)
    monkeypatch.setattr(problem, "SEARCH_ROWS", 1000)
    monkeypatch.setattr(
        stretches.StretchPass, "agree", lambda *args: agreed.append(agree(*args)) or agreed[-1]
    )
    return agreed


@given(st.integers(65_537, 2_000_000))
def test_stretches_own_every_row_once(n_rows):
    rows = SortedRows(np.array([n_rows]), np.zeros((0, n_rows)), ())
    cut = stretches.cut(stretches.SortedSequences(None, {}, rows), 512)
    edges = [0, *(stretch.own_rows.stop for stretch in cut)]
    assert [stretch.own_rows.start for stretch in cut] == edges[:-1] and edges[-1] == rows.n_rows
    assert all(stretch.grid.n_steps <= 512 for stretch in cut)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("any", [40, 2500, 1, 333]),
        pytest.param("any", [2900], marks=pytest.mark.slow),
        pytest.param("left to right", [2900], marks=pytest.mark.slow),
        pytest.param("left to right", [40, 2500, 1, 333], marks=pytest.mark.slow),
        pytest.param("two chains", [700, 2500], marks=pytest.mark.slow),
    ],
)
def test_stretches_give_the_answers_of_the_whole(name, lengths, seams):
    rng = np.random.default_rng(5)
    values = chain(rng, PATTERNS[name], 1) if name in PATTERNS else oracle.random_values(rng, 4)
    data = drifting(rng, values, lengths)
    fit, exact = assert_exact(values, data)
    assert len(fit.bound.on(data).stretches) > 2
    assert fit.score_samples(data).sum() == pytest.approx(sum(e.log_likelihood for e in exact))
    assert_same_em_step(ppl.HMM(4, "normal", priors="flat"), values, data, exact)
    assert len(seams) >= 5 and all(seams)


@pytest.mark.slow
def test_stretches_that_have_not_forgotten_give_way_to_the_whole(seams):
    rng = np.random.default_rng(6)
    values = chain(rng, np.ones((4, 4)), 0.05)
    data = drifting(rng, values, [2900])
    _, exact = assert_exact(values, data)
    assert_same_em_step(ppl.HMM(4, "normal", priors="flat"), values, data, exact)
    assert len(seams) >= 5 and not any(seams)


@pytest.mark.slow
def test_stretches_read_covariates_weights_and_shuffled_rows(seams, monkeypatch):
    rng, ids = np.random.default_rng(7), np.repeat(range(4), [30, 2400, 2, 500])
    frame = pd.DataFrame({"id": ids, "t": range(len(ids)), "x": rng.integers(3, size=len(ids))})
    frame = frame.assign(z=rng.normal(size=4)[ids], w=1 + ids / 2, y=rng.poisson(3, len(ids)))
    frame = frame.sample(frac=1, random_state=0)
    keys = {"sequence": "id", "order": "t", "weights": "w"}
    model = ppl.HMM(2, {"y": "poisson"}, initial="z", transition="x", **keys)

    def answers():
        fit = model.fit(frame, n_starts=1, max_iter=2, tol=0)
        return *fit.values.values(), fit.score(frame), fit.state_probabilities(frame)

    ours = answers()
    assert len(seams) >= 5 and all(seams)
    monkeypatch.setattr(bound, "FEWEST_STEPS", 10**6)
    for each, whole in zip(ours, answers(), strict=True):
        np.testing.assert_allclose(each, whole, rtol=1e-8, atol=1e-10)
