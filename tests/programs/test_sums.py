"""Likelihoods, marginals, paths and left-out densities of users' programs, against brute force."""

from functools import cache, partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib import funsor
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import ppl_models as ppl
from ppl_models.distributions import DeepMixture, HiddenMarkov
from ppl_models.execution.mapping import one_draw
from ppl_models.programs.fit import ProgramFit
from ppl_models.programs.problem import ProgramProblem
from tests.programs import textbook as book
from tests.programs.textbook import brute_force

RNG = np.random.default_rng(0)
Y, X = RNG.normal(0, 1.5, (2, 8, 3))
BITS, LENGTHS = RNG.integers(2, size=(2, 4, 3)), np.array([4, 2])
TWO, THREE = range(2), range(3)

# The program, each discrete site's shape and values, and how often NumPyro counts masked cells.
CASES = {
    "student": (partial(book.student_mixture, Y[:5, 0]), {"z": ((5,), THREE)}, 1),
    "classes": (partial(book.latent_classes, BITS[0], Y[:4] > -1), {"z": ((4, 1), TWO)}, 1),
    "nested": (
        partial(book.nested_mixture, Y[:2]),
        {"kind": ((2, 1), TWO), "z": ((2, 3), THREE)},
        1,
    ),
    "change": (
        partial(book.change_point, np.array([4, 5, 1, 0, 2])),
        {"year": ((), range(1, 5))},
        1,
    ),
    "hmm": (partial(book.hmm, Y[:6, 0], k=3), {"z_0": ((), THREE), "z": ((5,), THREE)}, 1),
    "ragged": (partial(book.covariate_hmm, Y[:4, :2], X[:4, :2], LENGTHS), {"z": ((4, 2), TWO)}, 4),
    "lagged": (partial(book.autoregressive_hmm, Y[:, 0]), {"z_0": ((), TWO), "z": ((8,), TWO)}, 1),
    "factorial": (
        partial(book.factorial_hmm, Y[:3, :2], sizes=(2, 3)),
        {"a_0": ((), TWO), "b_0": ((), THREE), "a": ((3,), TWO), "b": ((3,), THREE)},
        1,
    ),
    "second_order": (partial(book.second_order_hmm, Y[:6, 0], k=3), {"z": ((6,), THREE)}, 1),
    "tones": (partial(book.tones, BITS, LENGTHS), {"x": ((4, 2, 1), THREE)}, 9),
    "clustered": (
        partial(book.clustered_hmm, Y[:3, :2], reverse=True),
        {"kind": ((2,), TWO), "z": ((3, 2), TWO), "outlier": ((3, 2), TWO)},
        1,
    ),
    "panel": (partial(book.panel_hmm, Y[:4, :2]), {"z_0": ((2,), TWO), "z": ((3, 2), TWO)}, 1),
    "recapture": (
        partial(book.capture_recapture, np.array([[1, 0, 1, 0, 0], [1, 1, 0, 0, 0]])),
        {"z": ((4, 2), TWO)},
        1,
    ),
    "hamilton": (partial(book.hamilton, Y[:, 0]), {"z": ((8,), TWO)}, 1),
    "left_to_right": (partial(book.left_to_right, Y[:6, 0]), {"z": ((6,), THREE)}, 1),
    "drifting": (partial(book.drifting_hmm, Y[:5, 0]), {"z": ((5,), TWO)}, 1),
    "one_step": (partial(book.hamilton, Y[:1, 0]), {"z": ((1,), TWO)}, 1),
    "looped": (
        partial(book.looped_hmm, Y.ravel()[:14]),
        {f"z_{t}": ((), TWO) for t in range(14)},
        1,
    ),
}
IN_CI = ("hmm", "ragged", "factorial", "second_order")


def cases(*names, fast=()):
    def marks(name):
        return [] if name in fast else [pytest.mark.slow, *[pytest.mark.ci] * (name in IN_CI)]

    return [pytest.param(name, marks=marks(name)) for name in names or CASES]


def at_random(program, seed=1):
    """A fit of the program with known, random parameters."""
    problem = ProgramProblem(program, (), {})
    z = np.random.default_rng(seed).uniform(-1.5, 1.5, problem.bound.size)
    return ProgramFit(problem, problem.bound.constrain(z))


@cache
def solved(name):
    program, sizes, repeats = CASES[name]
    fit = at_random(program)
    values, parts = brute_force(program, fit.problem.bound.latent(fit.values), sizes)
    joint = sum(part.reshape(len(part), -1).sum(1) for part in parts.values())
    if name == "clustered":
        # A reversed scan reads substituted values in the order of its own steps.
        values |= {site: values[site][:, ::-1] for site in ("z", "outlier")}
    return fit, values, parts, joint - np.log(repeats)


@pytest.mark.parametrize("name", cases(fast=["student"]))
def test_the_likelihood_is_the_sum_over_all_values(name):
    fit, _, _, joint = solved(name)
    assert fit.log_likelihood == pytest.approx(logsumexp(joint), abs=1e-9)


@pytest.mark.parametrize("name", cases(fast=["student"]))
def test_probabilities_and_decoding_are_those_of_brute_force(name):
    fit, values, _, joint = solved(name)
    for site, (_, support) in list(CASES[name][1].items())[-3:]:
        chances = np.tensordot(softmax(joint), values[site][..., None] == np.array(support), 1)
        np.testing.assert_allclose(fit.probabilities(site), chances, atol=1e-10, strict=True)
        # Masked cells tie, and both take the first value there.
        np.testing.assert_array_equal(fit.decode(site), values[site][joint.argmax()], strict=True)


@pytest.mark.parametrize("name", cases("nested", "factorial", "second_order", "clustered"))
def test_sampled_paths_have_the_joint_posterior(name):
    fit, values, _, joint = solved(name)
    sites, n = list(values)[-2:], 4000
    drawn = np.hstack([fit.sample_paths(site, n).reshape(n, -1) for site in sites])
    every = np.hstack([values[site].reshape(len(joint), -1) for site in sites])
    same = np.tensordot(softmax(joint), every[:, :, None] == every[:, None], 1)
    np.testing.assert_allclose((drawn[:, :, None] == drawn[:, None]).mean(0), same, atol=0.035)
    np.testing.assert_allclose(drawn.mean(0), softmax(joint) @ every, atol=0.06)


def pointwise(fit, unit):
    checks = fit.problem.checks(unit)
    (scores,) = next(checks.pointwise(one_draw(fit.values))).values()
    return scores[0], checks


def by_step(name):
    """The observed sites' log densities as ``[case, step, sequence]``, and the joint's."""
    _, _, parts, joint = solved(name)
    match name:
        case "hmm":
            observed = np.column_stack([parts["y_0"], parts["y"]])
        case "factorial":
            observed = parts["first"] + parts["total"]
        case "change":
            observed = parts["counts"]
        case "tones":
            observed = parts["y"].sum(-1)
        case _:
            observed = parts["y"]
    return observed.reshape(*observed.shape[:2], -1), joint


@pytest.mark.parametrize("name", cases("hmm", "ragged", "factorial", "second_order", "tones"))
def test_a_step_is_scored_given_the_others_or_the_earlier_ones(name):
    fit, (observed, joint) = solved(name)[0], by_step(name)
    joint = joint[:, None, None]
    given_others = logsumexp(joint) - logsumexp(joint - observed, 0)
    np.testing.assert_allclose(pointwise(fit, "step")[0], given_others.T.squeeze(), atol=1e-9)
    later = observed[:, ::-1].cumsum(1)[:, ::-1]
    ahead = logsumexp(joint - later + observed, 0) - logsumexp(joint - later, 0)
    np.testing.assert_allclose(pointwise(fit, "step_ahead")[0], ahead.T.squeeze(), atol=1e-9)
    np.testing.assert_allclose(pointwise(fit, "sequence")[0], ahead.sum(0).squeeze(), atol=1e-9)
    assert fit.n_observations == (observed[0] != 0).sum()


@pytest.mark.parametrize("name", cases("student", "change", fast=["student"]))
def test_a_row_is_scored_given_the_others(name):
    fit, (observed, joint) = solved(name)[0], by_step(name)
    expected = logsumexp(joint) - logsumexp(joint[:, None] - observed[..., 0], 0)
    scores, checks = pointwise(fit, None)
    np.testing.assert_allclose(scores, expected, atol=1e-9)
    assert checks.unit == "row"


@pytest.mark.parametrize("name", cases("lagged", "hamilton"))
def test_a_program_that_reads_its_lags_is_scored_one_step_ahead(name):
    fit = solved(name)[0]
    scores, checks = pointwise(fit, None)
    assert checks.unit == "step_ahead" and scores.sum() == pytest.approx(fit.log_likelihood)


LONG = RNG.normal(0, 1.5, (150, 30))
LARGE = {
    "hmm": partial(book.hmm, LONG.ravel()[:3000], k=3),
    "few": partial(book.covariate_hmm, LONG[:, :5], LONG[:, 5:10], np.full(5, 150)),
    "many": partial(book.covariate_hmm, LONG[:20], LONG[20:40], np.full(30, 20)),
    "second_order": partial(book.second_order_hmm, LONG.ravel()[:301]),
    "factorial": partial(book.factorial_hmm, LONG[:, :2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_long_chains_have_the_density_and_gradient_that_funsor_gives(name, x64):
    target = ProgramProblem(LARGE[name], (), {}).target
    z = np.random.default_rng(2).uniform(-1, 1, target.size)
    enumerated = funsor.enum(funsor.config_enumerate(LARGE[name]), -2)

    def log_density(z):
        return -potential_energy(enumerated, (), {}, target.density.split(z), enum=True)

    value, gradient = jax.jit(jax.value_and_grad(log_density))(z)
    ours = target.evaluate(z, jacobian=True)
    assert ours.value == pytest.approx(float(value), rel=1e-11)
    np.testing.assert_allclose(ours.gradient, gradient, rtol=1e-7, atol=1e-8)


@pytest.mark.slow
def test_the_states_inside_hidden_markov_decode_as_the_built_in_model_does():
    y = Y[:, :2].T.copy()
    y[0, 3] = y[1, 5:] = np.nan

    def program():
        initial, moves = book.simplexes("initial", 3), book.simplexes("transition", 3, 3)
        emission = dist.Normal(book.normals("y_loc", 5, 3), 1.0)
        with numpyro.plate("sequence", 2):
            numpyro.sample("y", HiddenMarkov(initial, moves, emission), obs=y)

    fit, sequences, real = at_random(program), [y[0], y[1, :5]], np.arange(16).reshape(2, 8) < 13
    known = ppl.HMM(3, "normal").with_params(**fit.values, y_scale=1.0)
    assert fit.log_likelihood == pytest.approx(known.score(sequences))
    np.testing.assert_array_equal(fit.decode("y")[real], known.decode(sequences))
    np.testing.assert_allclose(fit.probabilities()[real], known.state_probabilities(sequences))
    assert fit.sample_paths("y", 7).shape == (7, 2, 8)
    assert fit.label_axes == [{"initial": (0,), "transition": (0, 1), "y_loc": (0,)}]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deep", "numpyro"])
def test_the_components_inside_a_mixture_distribution_are_decoded(family):
    def program():
        weights, loc = book.simplexes("weights", 3), book.normals("loc", 5, 3, 3)
        mixture = (
            DeepMixture(weights, loc, None, np.ones((3, 3)))
            if family == "deep"
            else dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(loc).to_event(1))
        )
        numpyro.sample("y", mixture, obs=Y)

    fit = at_random(program)
    squares = ((Y[:, None] - fit.values["loc"]) ** 2).sum(-1)
    joint = np.log(fit.values["weights"]) - squares / 2 - 1.5 * np.log(2 * np.pi)
    assert fit.log_likelihood == pytest.approx(logsumexp(joint, 1).sum())
    np.testing.assert_allclose(fit.probabilities("y"), softmax(joint, 1))
    np.testing.assert_array_equal(fit.decode("y"), joint.argmax(1))
    assert fit.label_axes == [{"weights": (0,), "loc": (0,)}]


@pytest.mark.slow
def test_obs_mask_leaves_out_missing_data_and_keeps_known_labels():
    y, seen, labels = Y[:, 0], np.arange(8) % 3 != 1, np.array([0, 1, 1, 0, 0, 1, 0, 1])
    is_known = np.arange(8) < 3

    def program():
        weights, loc = book.simplexes("weights", 2), book.normals("loc", 5, 2)
        with numpyro.plate("row", 8):
            prior = dist.Categorical(weights)
            z = numpyro.sample(
                "z", prior, obs=labels, obs_mask=is_known, infer={"enumerate": "parallel"}
            )
            numpyro.sample("y", dist.Normal(loc[z]), obs=np.where(seen, y, np.nan), obs_mask=seen)

    fit = at_random(program)
    densities = -((y[:, None] - fit.values["loc"]) ** 2 + np.log(2 * np.pi)) / 2
    joint = np.log(fit.values["weights"]) + seen[:, None] * densities
    joint[is_known[:, None] & (labels[:, None] != np.arange(2))] = -np.inf
    assert set(fit.values) == {"weights", "loc"} and not fit.label_axes
    assert fit.log_likelihood == pytest.approx(logsumexp(joint, 1).sum())
    np.testing.assert_allclose(fit.probabilities("z"), softmax(joint, 1), atol=1e-12)
    np.testing.assert_array_equal(fit.decode("z"), joint.argmax(1))


@pytest.mark.slow
def test_a_discrete_site_of_a_scan_can_be_observed_by_conditioning():
    path = np.array([0, 1, 1, 0, 1, 0, 0, 1])
    fit = at_random(handlers.condition(CASES["hamilton"][0], {"z": path}))
    _, values, _, joint = solved("hamilton")
    assert fit.log_likelihood == pytest.approx(joint[(values["z"] == path).all(1)].item())


@pytest.mark.slow
def test_a_first_state_in_int32_serves():
    fit = at_random(partial(book.tones, BITS, LENGTHS, dtype=np.int32))
    assert fit.log_likelihood == pytest.approx(solved("tones")[0].log_likelihood)


@pytest.mark.slow
def test_two_chains_of_one_scan_can_be_in_different_plates():
    @funsor.config_enumerate
    def program():
        moves, loc = book.simplexes("moves", 2, 2), book.normals("loc", 5, 2)

        def step(previous, y):
            alone = numpyro.sample("alone", dist.Categorical(moves[previous[0]]))
            numpyro.sample("first", dist.Normal(loc[alone]), obs=y[0])
            with numpyro.plate("sequence", 2):
                z = numpyro.sample("z", dist.Categorical(moves[previous[1]]))
                numpyro.sample("y", dist.Normal(loc[z]), obs=y[1:])
            return (alone, z), None

        scan(step, (0, np.zeros(2, int)), Y[:3])

    fit = at_random(program)
    _, parts = brute_force(program, fit.values, {"alone": ((3,), TWO), "z": ((3, 2), TWO)})
    joint = sum(part.reshape(len(part), -1).sum(1) for part in parts.values())
    assert fit.log_likelihood == pytest.approx(logsumexp(joint))


@pytest.mark.slow
def test_funsor_sums_a_program_that_has_too_many_axes():
    y = LONG[:26, 0]

    def program():
        book.looped_hmm(y)
        scan(lambda _, x: (None, numpyro.sample("x", dist.Normal(), obs=x)), None, y)

    fit = at_random(program)
    moves, loc = fit.values["moves"], fit.values["loc"]
    known = ppl.HMM(2, "normal").with_params(
        initial=moves[0], transition=moves, y_loc=loc, y_scale=1.0
    )
    assert fit.log_likelihood == pytest.approx(known.score(y) + norm.logpdf(y).sum())
    with pytest.raises(ppl.DataError, match="Only funsor"):
        fit.decode("z_3")


def ragged_frame():
    frame = pd.DataFrame({"y": Y.ravel(), "x": X.ravel(), "id": np.repeat([0, 1, 2], [12, 4, 8])})
    frame.loc[5, "y"] = np.nan
    return frame.assign(symbol=RNG.integers(3, size=24))


@pytest.mark.slow
def test_the_enumerated_program_of_a_ragged_hmm_answers_as_its_model():
    frame, channels = ragged_frame(), {"y": "normal", "symbol": "categorical"}
    model = ppl.HMM(3, channels, transition="x", sequence="id")
    fit = at_random(partial(model.enumerated_program, model.prepare(frame)))
    known, real = model.with_params(frame, **fit.values), np.arange(12) < np.c_[[12, 4, 8]]
    assert fit.log_likelihood == pytest.approx(known.score(frame))
    np.testing.assert_array_equal(fit.decode("state").T[real], known.decode(frame))
    np.testing.assert_allclose(
        fit.probabilities().swapaxes(0, 1)[real], known.state_probabilities(frame)
    )
    assert fit.label_axes[0]["y_loc"] == (0,) and fit.n_observations == 24
