"""Maximise NumPyro's ELBO with Adam, from the Laplace approximation until the guide settles."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import Trace_ELBO

from ppl_models.core.arrays import Numbers, random_key
from ppl_models.core.errors import require_count
from ppl_models.execution.mapping import over_draws
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.runtime import compiled, on_device
from ppl_models.execution.workers import Pacer
from ppl_models.inference import laplace, pareto
from ppl_models.inference.protocol import Outcome, Problem, Report
from ppl_models.inference.svi.guides import Guide, Weights, start_guide
from ppl_models.inference.target import Density, ProgramData, Target, in_place_of

if TYPE_CHECKING:
    import optax

K_HAT_LIMIT = 0.7
_CHUNK = 128
_WINDOW = 100
_K_HAT_DRAWS = 2000


class Batches(NamedTuple):
    """Minibatches stacked on a first axis, and how far each one's gradient is off at the mode.

    Subtracting that known error leaves the gradient unbiased and removes most of its noise.
    """

    data: ProgramData
    errors: Numbers


class Progress(NamedTuple):
    """The weights, Adam's state, the number of steps taken, and this window's sum of weights."""

    weights: Weights
    adam: "optax.OptState"
    n_steps: Numbers
    total: Weights


def _adam(rate: Numbers) -> "optax.GradientTransformation":
    import optax

    # The large eps makes steps shrink with the gradient once it is small, as plain descent's do.
    return optax.adam(rate, b1=0.8, b2=0.95, eps=0.3)


def _guide(family: Guide, *_: object) -> None:
    weights = Weights(*(numpyro.param(name) for name in Weights._fields))
    noise = jax.random.normal(numpyro.prng_key(), (family.noise_size(weights),))
    deviation = family.deviation(weights, noise)
    # Scoring the draw under frozen weights drops a term whose mean is zero. The gradient then has
    # no noise at all where the guide is exact.
    frozen = lax.stop_gradient(weights)
    z = family.position(weights, deviation)
    log_density = family.log_prob(
        frozen, deviation + _in_deviations(family, weights.shift - frozen.shift)
    )
    numpyro.sample("z", dist.Delta(z, log_density=log_density, event_dim=1))


def _in_deviations(family: Guide, shift: Array) -> Array:
    if family.unit is None:
        return shift
    return (
        family.factor @ shift if family.factor.ndim == 2 else family.factor * shift
    ) / family.unit


def _model(family: Guide, density: Density, data: ProgramData, error: Array) -> None:
    z = numpyro.sample(
        "z", dist.ImproperUniform(dist.constraints.real_vector, (), family.center.shape)
    )
    with numpyro.handlers.block():
        log_density = density.log_density(z, data)
    numpyro.factor("density", log_density - error @ (z - family.center))


@compiled
def _steps(
    density: Density,
    family: Guide,
    data: ProgramData,
    state: Progress,
    rate: Array,
    seed: Array,
    n: Array,
) -> tuple[Progress, Array]:
    """Take ``n`` steps up the ELBO, skipping any whose estimate or gradient is not finite."""

    def step(i: Array, loop: tuple[Progress, Array]) -> tuple[Progress, Array]:
        (weights, adam, count, total), elbos = loop
        batch, error = data, jnp.zeros_like(family.center)
        if isinstance(data, Batches):
            batch, error = jax.tree.map(lambda part: part[count % len(part)], tuple(data))
        _, key = jax.random.split(jax.random.fold_in(random_key(seed, simple=True), count))

        def negative_elbo(weights: Weights) -> Array:
            arguments = family, density, batch, error
            return Trace_ELBO().loss(key, weights._asdict(), _model, _guide, *arguments)

        def descend() -> tuple[Weights, "optax.OptState", Array]:
            change, updated = _adam(rate).update(gradient, adam)
            return jax.tree.map(jnp.add, weights, change), updated, -loss

        loss, gradient = jax.value_and_grad(negative_elbo)(weights)
        finite = jnp.isfinite(ravel_pytree((loss, gradient))[0]).all()
        moved, updated, elbo = lax.cond(finite, descend, lambda: (weights, adam, jnp.nan))
        total = jax.tree.map(jnp.add, total, moved)
        return Progress(moved, updated, count + 1, total), elbos.at[i].set(elbo)

    return lax.fori_loop(0, n, step, (state, jnp.zeros(_CHUNK)))


def _log_weight(
    deviation: Array, density: Density, family: Guide, weights: Weights, data: ProgramData
) -> Array:
    return density.log_density(family.position(weights, deviation), data) - family.log_prob(
        weights, deviation
    )


def _batches(
    problem: Problem, target: Target, size: int, center: np.ndarray, rng: np.random.Generator
) -> ProgramData | Batches:
    require_count("batch_size", size)
    batches = [in_place_of(target.data, batch) for batch in problem.batches(size, rng)]
    if len(batches) == 1:
        return target.data
    gradients = np.stack(
        [target.evaluate(center, jacobian=True, data=batch).gradient for batch in batches]
    )
    return on_device(
        Batches(
            jax.tree.map(lambda *parts: np.stack(parts), *batches), gradients - gradients.mean(0)
        )
    )


def _optimise(
    target: Target,
    family: Guide,
    weights: Weights,
    data: ProgramData,
    seed: int,
    max_iter: int,
    tol: float,
    bar: Bar,
) -> tuple[Weights, np.ndarray, bool]:
    """Average the weights over windows, and stop when two in turn agree to ``tol`` posterior sds.

    When a window moves back against the one before, noise rather than distance is moving it: the
    step size is then halved and the window lengthened.
    """
    zeros = jax.tree.map(np.zeros_like, weights)
    # Adam starts from zeros, which are made on the host so that nothing is compiled for them.
    shapes = jax.eval_shape(_adam(0.0).init, weights)
    adam = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    state, pacer = Progress(weights, adam, np.int64(0), zeros), Pacer(_CHUNK)
    rate, window, elbos, last_move = 0.05, _WINDOW, np.zeros(0), None
    while len(elbos) < max_iter:
        state, length = state._replace(total=zeros), min(window, max_iter - len(elbos))
        end = len(elbos) + length
        while len(elbos) < end:
            done, (state, values) = pacer.run(
                lambda n: _steps(
                    target.density,
                    family,
                    data,
                    state,
                    np.float64(rate),
                    np.int64(seed),
                    np.int64(n),
                ),
                end - len(elbos),
            )
            elbos = np.append(elbos, values[:done])
            bar.update(done)
        before, weights = weights, Weights(*(part / length for part in state.total))
        move = np.concatenate([weights.shift - before.shift, weights.log_scale - before.log_scale])
        if last_move is not None:
            if np.sqrt(np.mean(move**2)) < tol and np.isfinite(elbos[-length:]).mean() > 0.9:
                return weights, elbos, True
            if move @ last_move < 0:
                rate, window = max(rate / 2, 0.002), min(2 * window, 16 * _WINDOW)
        last_move = move
    return weights, elbos, False


def fit_svi(
    problem: Problem,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    guide: str | None = None,
    rank: int = 10,
    batch_size: int | None = None,
    draws: int = laplace.DRAWS,
    max_iter: int = 30_000,
    tol: float = 0.03,
    n_starts: int | None = None,
    init: object = None,
) -> Outcome:
    """The guide is full-rank by default, and low-rank above 400 parameters."""
    laplace.require_proper(problem, "SVI")
    for name, value, least in (("rank", rank, 1), ("draws", draws, 25), ("max_iter", max_iter, 1)):
        require_count(name, value, least)
    modes, pivot, climbs = laplace.find_modes(problem, rng, n_starts, init, progress)
    gaussian = modes[0].gaussian
    target = laplace.sampled_target(problem, modes[0])
    kind, family, weights = start_guide(guide, rank, gaussian, rng)
    data = (
        target.data
        if batch_size is None
        else _batches(problem, target, batch_size, gaussian.center, rng)
    )
    with progress_bar(progress, "SVI") as bar:
        weights, elbos, converged = _optimise(
            target, on_device(family), weights, data, int(rng.integers(2**31)), max_iter, tol, bar
        )

    deviations = family.deviation(
        weights, rng.standard_normal((laplace.CHAINS * draws, family.noise_size(weights)))
    )
    log_weights = over_draws(
        _log_weight,
        deviations[:_K_HAT_DRAWS],
        family,
        weights,
        target.data,
        static=(target.density,),
    )
    log_weights = np.where(np.isfinite(log_weights), log_weights, -1e300)
    # Equal weights have no tail to fit: the guide is exact.
    exact = np.ptp(log_weights) < 1e-4
    k_hat = 0.0 if exact else float(pareto.smooth(log_weights[None])[1][0])
    z = family.position(weights, deviations)
    by_chain = modes[0].own(z).reshape(laplace.CHAINS, draws, -1)
    values, orders = laplace.aligned_draws(problem, by_chain, pivot)
    importance = np.exp(log_weights - log_weights.max())
    log_volume = gaussian.log_volume if family.unit is None else np.log(family.unit).sum()
    report = Report(
        "svi",
        converged,
        len(elbos),
        elbos + log_volume + target.size * np.log(2 * np.pi) / 2,
        options={"guide": kind, "rank": rank, "batch_size": batch_size, "max_iter": max_iter},
        climbs=climbs,
        mode_scores=tuple(mode.log_mass for mode in modes),
        relabelled=laplace.share_relabelled(orders),
        orders=orders,
        pareto_k=k_hat,
        efficiency=float(importance.sum() ** 2 / (importance**2).sum() / len(importance)),
        narrowness=float(np.min(z.std(0) / np.linalg.norm(gaussian.factor, axis=1)))
        if gaussian.usable and kind != "full_rank"
        else 1.0,
    )
    return Outcome(laplace.mean_of(problem, values), values, report)
