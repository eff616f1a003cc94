"""NumPyro's contract for distributions, against sums over paths and NumPyro's own classes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_models as ppl
from ppl_models.distributions import DeepMixture, HiddenMarkov, TopicMixture
from ppl_models.execution.constants import own_constants
from ppl_models.hmm import supports

NAN = np.nan
INITIAL, MOVES = np.array([0.6, 0.4]), np.array([[0.7, 0.3], [0.2, 0.8]])
LOW, PROBS = np.array([0.5, 2.0]), np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
NUMBERS, SYMBOLS = np.array([0.7, 2.2, NAN, 3.1]), np.array([0, 2, NAN, 1])
PAIRS = np.array([[0, 1], [2, 2], [NAN, NAN], [1, 0]])
COUNTS = np.array([[2, 1, 0], [0, 0, 3], [NAN] * 3, [1, 1, 1]])
KEY = jax.random.key(0)


def symbol(y):
    return PROBS[:, int(y)]


# Each emission as a function of one number at 1, some values, and a value's density in each state.
EMISSIONS = {
    "uniform": (
        lambda a: dist.Uniform(LOW, LOW + 2 * a),
        NUMBERS,
        lambda y: stats.uniform(LOW, 2).pdf(y),
    ),
    "pareto": (
        lambda a: dist.Pareto(LOW * a, 2 * a),
        NUMBERS,
        lambda y: stats.pareto(2, scale=LOW).pdf(y),
    ),
    "truncated": (
        lambda a: dist.TruncatedNormal(a, 1.0, low=LOW * a),
        NUMBERS,
        lambda y: stats.truncnorm(LOW - 1, np.inf, 1).pdf(y),
    ),
    "binomial": (
        lambda a: dist.Binomial(np.array([1, 4]), 0.3 * a),
        SYMBOLS,
        lambda y: stats.binom([1, 4], 0.3).pmf(y),
    ),
    "expanded": (
        lambda a: dist.Categorical(logits=a * np.log(PROBS)).expand([4, 2]),
        SYMBOLS,
        symbol,
    ),
    "masked": (
        lambda a: dist.Categorical(logits=a * np.log(PROBS)).mask(np.arange(4)[:, None] != 1),
        np.array([0, -1, NAN, 1]),
        lambda y: np.ones(2) if y < 0 else symbol(y),
    ),
    "independent": (
        lambda a: dist.Categorical(logits=a * np.log(PROBS)[:, None]).expand([2, 2]).to_event(1),
        PAIRS,
        lambda y: symbol(y[0]) * symbol(y[1]),
    ),
    "boxes": (
        lambda a: dist.Uniform(-1, a * np.array([[1.5, 3], [3, 3]])).to_event(1),
        PAIRS,
        lambda y: np.array([(y[0] < 1.5) / 10, 1 / 16]),
    ),
    "multinomial": (
        lambda a: dist.Multinomial(3, logits=a * np.log(PROBS)),
        COUNTS,
        lambda y: stats.multinomial(3, PROBS).pmf(y),
    ),
    "multivariate": (
        lambda a: dist.MultivariateNormal(a * np.eye(2), np.eye(2) + 0.5),
        PAIRS,
        lambda y: stats.multivariate_normal(cov=np.eye(2) + 0.5).pdf(y - np.eye(2)),
    ),
    "mixture": (
        lambda a: dist.MixtureSameFamily(
            dist.Categorical(PROBS), dist.Poisson(a * np.arange(1.0, 4)).expand([2, 3])
        ),
        SYMBOLS,
        lambda y: PROBS @ stats.poisson([1, 2, 3]).pmf(y),
    ),
    "mixed_symbols": (
        lambda a: dist.MixtureGeneral(
            dist.Categorical(MOVES),
            [dist.Categorical(logits=a * np.log(p)).expand([2]) for p in PROBS],
        ),
        SYMBOLS,
        lambda y: MOVES @ symbol(y),
    ),
}
QUICK = ("uniform", "independent")


def over_paths(density, values):
    by_step = [np.ones(2) if np.isnan(y).any() else density(y) for y in values]
    return np.log(
        sum(
            INITIAL[path[0]]
            * MOVES[path[:-1], path[1:]].prod()
            * np.prod([step[state] for step, state in zip(by_step, path, strict=True)])
            for path in itertools.product(range(2), repeat=len(values))
        )
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("name", EMISSIONS)
def test_an_emission_is_scored_in_each_state(name, validate):
    make, values, density = EMISSIONS[name]
    seen = [t for t, y in enumerate(values) if not np.isnan(y).any()]
    with dist.distribution.validation_enabled(validate):
        scores = jax.jit(lambda a, y: supports.log_density(make(a), y[:, None]))(1.0, values)
    np.testing.assert_allclose(np.exp(scores)[seen], [density(values[t]) for t in seen], 1e-4)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in EMISSIONS],
)
def test_hidden_markov_equals_the_sum_over_paths(x64, name):
    make, values, density = EMISSIONS[name]

    @jax.jit
    @jax.value_and_grad
    def score(a):
        return HiddenMarkov(INITIAL, MOVES, make(a)).log_prob(values)

    # Other tests use the same arrays in float32.
    with own_constants():
        (value, slope), (above, _), (below, _) = np.array(
            [score(1 + h) for h in (0.0, 1e-6, -1e-6)]
        )
    assert value == pytest.approx(over_paths(density, values))
    assert slope == pytest.approx((above - below) / 2e-6, 1e-5, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", EMISSIONS)
def test_hidden_markov_in_float32_as_an_argument_and_wrapped(name):
    make, values, density = EMISSIONS[name]
    chain = HiddenMarkov(INITIAL, MOVES, make(1.0), num_steps=4)

    @jax.jit
    def use(chain, both):
        wrapped = chain.expand([2]).mask(jnp.array([True, False]))
        drawn = wrapped.sample(KEY, (3,))
        return jax.vmap(chain.log_prob)(both), wrapped.log_prob(both), drawn, chain.support(drawn)

    mapped, masked, drawn, possible = use(chain, np.stack([values, values]))
    expected = over_paths(density, values)
    np.testing.assert_allclose([mapped, masked], [[expected, expected], [expected, 0]], 1e-4)
    assert drawn.shape == (3, 2, *values.shape) and possible.all()


def test_a_value_that_no_state_allows_is_impossible():
    chain = HiddenMarkov(INITIAL, MOVES, dist.Uniform(LOW, LOW + 1, validate_args=False))
    values = np.array([[1.0, 2.5], [1.0, 1.7]])
    scores, possible = jax.jit(lambda y: (chain.log_prob(y), chain.support(y)))(values)
    np.testing.assert_allclose(scores, [np.log(0.6 * 0.3), -np.inf], 1e-5)
    assert possible.tolist() == [True, False]


@pytest.mark.parametrize("varying", [False, True])
def test_moments_of_each_step(varying):
    moves = np.stack([MOVES, MOVES[::-1]]) if varying else MOVES
    first, second = np.broadcast_to(moves, (2, 2, 2))
    chances = np.stack([INITIAL, INITIAL @ first, INITIAL @ first @ second])
    chain = HiddenMarkov(INITIAL, moves, dist.Poisson(LOW), num_steps=3)
    mean, variance = jax.jit(lambda chain: (chain.mean, chain.variance))(chain)
    np.testing.assert_allclose(mean, chances @ LOW, 1e-5)
    np.testing.assert_allclose(variance, chances @ (LOW + LOW**2) - (chances @ LOW) ** 2, 1e-5)


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_documents_of_given_lengths_are_sampled_under_jit(traced):
    lengths, expected = jnp.array([0, 7]), dist.Multinomial(np.array([0, 7]), MOVES @ PROBS)

    @jax.jit
    def use(argument):
        mixture = argument if traced else TopicMixture(MOVES, PROBS, lengths)
        return mixture.sample(KEY, (4000,)), mixture.mean, mixture.variance

    drawn, mean, variance = use(TopicMixture(MOVES, PROBS, lengths))
    assert drawn.dtype.kind == "i" and (drawn.sum(-1) == lengths).all()
    np.testing.assert_allclose([mean, variance], [expected.mean, expected.variance], 1e-5)
    np.testing.assert_allclose([drawn.mean(0), drawn.var(0)], [mean, variance], 0.08)


def test_documents_that_are_missing_or_impossible_and_words_that_never_occur():
    topics = np.array([[0.5, 0.5, 0], [0.1, 0.9, 0]])
    counts = np.array([[2, 1, 0], [NAN, NAN, NAN], [0, 0, 1], [-1, 2, 0]])

    def score(proportions):
        scores = TopicMixture(proportions, topics).log_prob(counts)
        return scores[:2].sum(), scores

    slope, scores = jax.jit(jax.grad(score, has_aux=True))(INITIAL)
    words = INITIAL @ topics
    first = stats.multinomial(3, words).logpmf(counts[0])
    np.testing.assert_allclose(scores, [first, 0, -np.inf, -np.inf], 1e-5)
    np.testing.assert_allclose(slope, topics[:, :2] @ (counts[0, :2] / words[:2]), 1e-5)
    with pytest.raises(ppl.DataError, match="2 words"):
        TopicMixture(INITIAL, topics).log_prob(np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_deep_mixture_under_jit_vmap_and_wrappers(double, dense):
    with jax.enable_x64(double), own_constants():
        rows, loc = jnp.array([[0.3, 1.0], [NAN, 2.0], [NAN, NAN]]), jnp.array(MOVES) * 3
        weights, noise = jnp.array(INITIAL), jnp.stack([jnp.eye(2)] * 2) if dense else loc * 0 + 1

        def expected(loc):
            cells = dist.Normal(loc).log_prob(jnp.nan_to_num(rows)[:, None])
            cells = jnp.where(jnp.isnan(rows)[:, None], 0, cells)
            return jax.nn.logsumexp(cells.sum(-1) + jnp.log(weights), -1).sum()

        def mapped(loc):
            return jax.vmap(DeepMixture(weights, loc, None, noise).log_prob)(rows).sum()

        def wrapped(loc):
            mixture = DeepMixture(weights, loc, None, noise).expand([3])
            return mixture.mask(jnp.arange(3) < 2).to_event(1).log_prob(rows)

        for score in (mapped, wrapped):
            for ours, theirs in zip(
                jax.jit(jax.value_and_grad(score))(loc),
                jax.value_and_grad(expected)(loc),
                strict=True,
            ):
                np.testing.assert_allclose(ours, theirs, 1e-4)
        mixture = DeepMixture(weights, loc, None, noise)
        drawn = jax.jit(lambda mixture: mixture.expand([2]).sample(KEY, (4000,)))(mixture)
        assert drawn.shape == (4000, 2, 2)
        np.testing.assert_allclose(drawn.mean((0, 1)), mixture.mean, atol=0.05)
        np.testing.assert_allclose(drawn.var((0, 1)), mixture.variance, 0.05)
