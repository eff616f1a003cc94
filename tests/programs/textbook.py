"""Programs as students and NumPyro's own examples write them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate, markov
from numpyro.ops.indexing import Vindex


def simplexes(name, *shape):
    return sample(name, dist.Dirichlet(jnp.ones(shape)).to_event(len(shape) - 1))


def normals(name, sd, *shape):
    return sample(name, dist.Normal(0, sd).expand(shape).to_event(len(shape)))


@config_enumerate
def student_mixture(y, k=3):
    weights = simplexes("weights", k)
    with plate("component", k):
        scale = sample("scale", dist.LogNormal(0, 1))
        loc = sample("loc", dist.Normal(0, 10))
    df = sample("df", dist.Gamma(4, 0.5))
    numpyro.deterministic("variance", scale**2)
    with plate("row", len(y)):
        z = sample("z", dist.Categorical(weights))
        mean = numpyro.deterministic("mean", loc[z])
        sample("y", dist.StudentT(df, mean, scale[z]), obs=y)


def normal_mixture(y, k=3):
    weights = simplexes("weights", k)
    with plate("component", k):
        loc = sample("loc", dist.Normal(0, 10))
        scale = sample("scale", dist.LogNormal(0, 1))
    with plate("row", len(y)):
        z = sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(loc[z], scale[z]), obs=y)


def coin_mixture(y):
    share, loc = sample("share", dist.Beta(2, 2)), normals("loc", 10, 2)
    with plate("row", len(y)):
        z = sample("z", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(loc[z], 1), obs=y)


def latent_classes(answers, seen, k=2):
    weights = simplexes("weights", k)
    p = sample("p", dist.Beta(2, 2).expand([k, answers.shape[1]]).to_event(2))
    with plate("row", len(answers), dim=-2):
        z = sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        with plate("item", answers.shape[1], dim=-1) as item, handlers.mask(mask=seen):
            sample("answers", dist.Bernoulli(Vindex(p)[z, item]), obs=answers)


def nested_mixture(y):
    """Each group has a kind, and each of its rows a component given that kind."""
    kinds, within, loc = simplexes("kinds", 2), simplexes("within", 2, 3), normals("loc", 5, 3)
    with plate("group", y.shape[0], dim=-2):
        kind = sample("kind", dist.Categorical(kinds), infer={"enumerate": "parallel"})
        with plate("row", y.shape[1], dim=-1):
            z = sample("z", dist.Categorical(within[kind]), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(loc[z], 1), obs=y)


def change_point(counts):
    rates = sample("rates", dist.Exponential(0.2).expand([2]).to_event(1))
    year = sample("year", dist.DiscreteUniform(1, len(counts) - 1), infer={"enumerate": "parallel"})
    with plate("time", len(counts)) as t:
        sample("counts", dist.Poisson(jnp.where(t < year, rates[0], rates[1])), obs=counts)


def hmm(y, k=2):
    """One sequence, whose first state is drawn before the scan."""
    initial, moves = simplexes("initial", k), simplexes("transition", k, k)
    with plate("state", k):
        loc = sample("loc", dist.Normal(0, 10))
        scale = sample("scale", dist.LogNormal(0, 1))

    def step(previous, y):
        z = sample("z", dist.Categorical(moves[previous]), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(loc[z], scale[z]), obs=y)
        return z, z

    first = sample("z_0", dist.Categorical(initial), infer={"enumerate": "parallel"})
    sample("y_0", dist.Normal(loc[first], scale[first]), obs=y[0])
    scan(step, first, y[1:])


def panel_hmm(y, k=2):
    """The same for ``[step, sequence]`` data."""
    initial, moves = simplexes("initial", k), simplexes("transition", k, k)
    with plate("state", k):
        loc = sample("loc", dist.Normal(0, 10))
        scale = sample("scale", dist.LogNormal(0, 1))

    def step(previous, y):
        with plate("sequence", len(y)):
            z = sample("z", dist.Categorical(moves[previous]), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(loc[z], scale[z]), obs=y)
        return z, None

    with plate("sequence", y.shape[1]):
        first = sample("z_0", dist.Categorical(initial), infer={"enumerate": "parallel"})
        sample("y_0", dist.Normal(loc[first], scale[first]), obs=y[0])
    scan(step, first, y[1:])


def covariate_hmm(y, x, lengths, k=2):
    """Ragged ``[step, sequence]`` data, with a counter in the carry and an int32 first state."""
    initial, loc = simplexes("initial", k), normals("loc", 10, k)
    intercept, slope = normals("intercept", 1.5, k, k), normals("slope", 1, k, k)
    scale = sample("scale", dist.HalfNormal(2))

    def step(carry, row):
        (previous, t), (y, x) = carry, row
        with plate("sequence", len(lengths)), handlers.mask(mask=t < lengths):
            moving = intercept[previous] + slope[previous] * x[:, None]
            logits = jnp.where(t == 0, jnp.log(initial), moving)
            z = sample("z", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(loc[z], scale), obs=y)
        return (z, t + 1), None

    scan(step, (jnp.zeros(len(lengths), int), 0), (y, x))


def autoregressive_hmm(y, k=2):
    moves, level = simplexes("transition", k, k), normals("level", 5, k)
    phi = sample("phi", dist.Uniform(-1, 1).expand([k]).to_event(1))
    scale = sample("scale", dist.HalfNormal(2))

    def step(carry, y):
        previous, lagged = carry
        z = sample("z", dist.Categorical(moves[previous]), infer={"enumerate": "parallel"})
        return (z, sample("y", dist.Normal(level[z] + phi[z] * lagged, scale), obs=y)), None

    scan(
        step,
        (sample("z_0", dist.Categorical(jnp.ones(k) / k), infer={"enumerate": "parallel"}), 0.0),
        y,
    )


@config_enumerate
def factorial_hmm(y, sizes=(2, 2)):
    """Each chain sets the mean of one column, and both add to a third."""
    moves = [simplexes(f"transition_{name}", k, k) for name, k in zip("ab", sizes, strict=True)]
    locs = [normals(f"loc_{name}", 5, k) for name, k in zip("ab", sizes, strict=True)]
    scale = sample("scale", dist.HalfNormal(2))

    def step(previous, y):
        a = sample("a", dist.Categorical(moves[0][previous[0]]))
        b = sample("b", dist.Categorical(moves[1][previous[1]]))
        sample("first", dist.Normal(locs[0][a], scale), obs=y[0])
        sample("total", dist.Normal(locs[0][a] + locs[1][b], scale), obs=y[1])
        return (a, b), None

    first = (
        sample(f"{name}_0", dist.Categorical(jnp.ones(k) / k))
        for name, k in zip("ab", sizes, strict=True)
    )
    scan(step, tuple(first), y)


def second_order_hmm(y, k=2, history=2):
    moves, loc = simplexes("transition", k, k, k), normals("loc", 10, k)
    scale = sample("scale", dist.HalfNormal(2))

    def step(carry, row):
        (older, previous), (t, y) = carry, row
        probs = jnp.where(t < 2, 1 / k, Vindex(moves)[older, previous])
        z = sample("z", dist.Categorical(probs), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(loc[z], scale), obs=y)
        return (previous, z), None

    scan(step, (0, 0), (jnp.arange(len(y)), y), history=history)


def tones(sequences, lengths, k=3, dtype=int):
    """The first model of NumPyro's ``hmm_enum`` example, which starts from state 0."""
    n, _, n_tones = sequences.shape
    probs_x = sample("probs_x", dist.Dirichlet(0.9 * jnp.eye(k) + 1.1).to_event(1))
    probs_y = sample("probs_y", dist.Beta(1.5, 2).expand([k, n_tones]).to_event(2))

    def step(carry, y):
        previous, t = carry
        with plate("sequences", n, dim=-2), handlers.mask(mask=(t < lengths)[..., None]):
            x = sample("x", dist.Categorical(probs_x[previous]), infer={"enumerate": "parallel"})
            with plate("tones", n_tones, dim=-1):
                sample("y", dist.Bernoulli(probs_y[x.squeeze(-1)]), obs=y)
        return (x, t + 1), None

    scan(step, (jnp.zeros((n, 1), dtype=dtype), 0), jnp.swapaxes(sequences, 0, 1))


@config_enumerate
def clustered_hmm(y, reverse=False):
    """A kind for each sequence picks its transitions, and each step may be an outlier."""
    kinds, moves, loc = simplexes("kinds", 2), simplexes("moves", 2, 2, 2), normals("loc", 5, 2)
    sequences = plate("sequence", y.shape[1])
    with sequences:
        kind = sample("kind", dist.Categorical(kinds))

    def step(previous, y):
        with plate("sequence", len(y)):
            z = sample("z", dist.Categorical(Vindex(moves)[kind, previous]))
            outlier = sample("outlier", dist.Bernoulli(0.3))
            sample("y", dist.Normal(loc[z], 1 + 2 * outlier), obs=y)
        return z, None

    scan(step, jnp.zeros(y.shape[1], int), y, reverse=reverse)


@config_enumerate
def hamilton(y):
    """The carry is a real number that depends on the last state."""
    moves, mean = simplexes("moves", 2, 2), normals("mean", 5, 2)
    phi = sample("phi", dist.Uniform(-1, 1))

    def step(carry, y):
        z = sample("z", dist.Categorical(moves[carry[0]]))
        sample("y", dist.Normal(mean[z] + phi * carry[1], 1), obs=y)
        return (z, y - mean[z]), z

    numpyro.deterministic("states", scan(step, (0, 0.0), y)[1])


@config_enumerate
def capture_recapture(history):
    """NumPyro's example, for ``[animal, occasion]`` data. The mask is carried along."""
    phi, rho = sample("phi", dist.Uniform(0, 1)), sample("rho", dist.Uniform(0, 1))

    def step(carry, y):
        was_seen, z = carry
        with plate("animals", len(y), dim=-1), handlers.mask(mask=was_seen):
            z = sample(
                "z", dist.Bernoulli(dist.util.clamp_probs(was_seen * phi * z + 1 - was_seen))
            )
            sample("y", dist.Bernoulli(dist.util.clamp_probs(rho * z)), obs=y)
        return (was_seen | y.astype(bool), z), None

    scan(step, (history[:, 0].astype(bool), jnp.ones(len(history), int)), history.T[1:])


@config_enumerate
def left_to_right(y):
    stay, loc = sample("stay", dist.Beta(2, 2)), normals("loc", 5, 3)
    moves = stay * jnp.eye(3) + (1 - stay) * jnp.array([[0, 1, 0], [0, 0, 1], [0, 0, 1]])

    def step(previous, y):
        z = sample("z", dist.Categorical(moves[previous]))
        sample("y", dist.Normal(loc[z], 1), obs=y)
        return z, None

    scan(step, 0, y)


@config_enumerate
def looped_hmm(y):
    moves, loc, z = simplexes("moves", 2, 2), normals("loc", 5, 2), 0
    for t in markov(range(len(y))):
        z = sample(f"z_{t}", dist.Categorical(moves[z]))
        sample(f"y_{t}", dist.Normal(loc[z], 1), obs=y[t])


@config_enumerate
def drifting_hmm(y):
    """A continuous site inside the scan."""
    moves, jump = simplexes("moves", 2, 2), normals("jump", 5, 2)

    def step(carry, y):
        z = sample("z", dist.Categorical(moves[carry[0]]))
        level = sample("level", dist.Normal(carry[1], 0.5))
        sample("y", dist.Normal(level + jump[z], 1), obs=y)
        return (z, level), None

    scan(step, (0, 0.0), y)


def markov_chain(rng, moves, n_steps):
    states, uniform = np.zeros(n_steps, int), rng.random(n_steps)
    for t in range(1, n_steps):
        states[t] = np.searchsorted(np.cumsum(moves[states[t - 1]]), uniform[t])
    return states


def sticky(k, stay=0.9):
    return stay * np.eye(k) + (1 - stay) * (1 - np.eye(k)) / (k - 1)


def brute_force(program, values, sizes):
    """Every value of the discrete sites, as ``{site: [case, ...]}``, and its trace's log densities.

    ``sizes`` gives each discrete site's shape and values. NumPyro runs the program plainly.
    """
    counts = {name: int(np.prod(shape)) for name, (shape, _) in sizes.items()}
    axes = [support for name, (_, support) in sizes.items() for _ in range(counts[name])]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    parts = np.split(grid, np.cumsum(list(counts.values()))[:-1], 1)
    cases = {n: part.reshape(-1, *sizes[n][0]) for n, part in zip(sizes, parts, strict=True)}

    def log_densities(case):
        given = handlers.substitute(handlers.seed(program, 0), values | case)
        return {
            name: site["fn"].log_prob(site["value"])
            for name, site in handlers.trace(given).get_trace().items()
            if site["type"] == "sample" and name not in values
        }

    with jax.enable_x64(True):
        values = jax.tree.map(jnp.asarray, values)
        return cases, jax.tree.map(np.asarray, jax.jit(jax.vmap(log_densities))(cases))
