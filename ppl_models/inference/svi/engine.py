"""The ``svi`` engine: NumPyro's SVI from the Laplace approximation, until the guide
stops moving.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState

from ppl_models.core.arrays import random_key
from ppl_models.core.errors import require_count
from ppl_models.execution.mapping import over_draws
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.runtime import compiled, on_device
from ppl_models.execution.workers import Pacer
from ppl_models.inference import laplace, pareto, turns
from ppl_models.inference.protocol import Outcome, Problem, Report
from ppl_models.inference.svi.guides import Guide, Weights, start_guide
from ppl_models.inference.target import Density, Target

K_HAT_LIMIT = 0.7
_CHUNK = 128
_WINDOW = 100
_K_HAT_DRAWS = 2000


class Batches(NamedTuple):
    """Minibatches stacked on a first axis, and how far each one's gradient is off at the mode.

    Subtracting that known error leaves the gradient unbiased and removes most of its noise.
    """

    data: Any
    errors: Any


class State(NamedTuple):
    """The optimiser's step count and moments, and the sum of the weights over this window."""

    optimiser: Any
    total: Weights


def _guide(frame: Guide, *_: Any) -> None:
    weights = Weights(*(numpyro.param(name) for name in Weights._fields))
    noise = jax.random.normal(numpyro.prng_key(), (frame.noise_size(weights),))
    deviation = frame.deviation(weights, noise)
    # Scoring the draw under frozen weights drops a term whose mean is zero. The gradient then has
    # no noise at all where the guide is exact.
    frozen = lax.stop_gradient(weights)
    z = frame.position(weights, deviation)
    log_density = frame.log_prob(
        frozen, deviation + _in_deviations(frame, weights.shift - frozen.shift)
    )
    numpyro.sample("z", dist.Delta(z, log_density=log_density, event_dim=1))


def _in_deviations(frame: Guide, shift: Array) -> Array:
    if frame.unit is None:
        return shift
    return (frame.factor @ shift if frame.factor.ndim == 2 else frame.factor * shift) / frame.unit


def _model(frame: Guide, density: Density, data: Any, error: Array) -> None:
    z = numpyro.sample(
        "z", dist.ImproperUniform(dist.constraints.real_vector, (), frame.center.shape)
    )
    with numpyro.handlers.block():
        log_density = density.log_density(z, data)
    numpyro.factor("density", log_density - error @ (z - frame.center))


@compiled
def _steps(
    density: Density, frame: Guide, data: Any, state: State, rate: Array, seed: Array, n: Array
) -> tuple[State, Array]:
    # The large eps makes steps shrink with the gradient once it is small, as plain descent's do.
    svi = SVI(_model, _guide, numpyro.optim.Adam(rate, b1=0.8, b2=0.95, eps=0.3), Trace_ELBO())
    svi.constrain_fn = lambda weights: weights
    structure = jax.tree.structure(svi.optim.init(state.total._asdict()))

    def step(i: Array, loop: tuple[State, Array]) -> tuple[State, Array]:
        state, elbos = loop
        count = state.optimiser[0]
        batch, error = data, jnp.zeros_like(frame.center)
        if isinstance(data, Batches):
            batch, error = jax.tree.map(lambda part: part[count % len(part)], tuple(data))
        current = SVIState(
            jax.tree.unflatten(structure, state.optimiser),
            None,
            jax.random.fold_in(random_key(seed, simple=True), count),
        )
        updated, loss = svi.stable_update(current, frame, density, batch, error)
        total = jax.tree.map(jnp.add, state.total, Weights(**svi.get_params(updated)))
        optimiser = [count + 1, *jax.tree.leaves(updated.optim_state)[1:]]
        return State(optimiser, total), elbos.at[i].set(-loss)

    return lax.fori_loop(0, n, step, (state, jnp.zeros(_CHUNK)))


def _log_weight(
    deviation: Array, density: Density, frame: Guide, weights: Weights, data: Any
) -> Array:
    return density.log_density(frame.position(weights, deviation), data) - frame.log_prob(
        weights, deviation
    )


def _batches(
    problem: Problem, target: Target, size: int, center: np.ndarray, rng: np.random.Generator
) -> Any:
    require_count("batch_size", size)
    batches = [turns.as_data_of(target, batch) for batch in problem.batches(size, rng)]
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
    frame: Guide,
    weights: Weights,
    data: Any,
    seed: int,
    max_iter: int,
    tol: float,
    bar: Any,
) -> tuple[Weights, np.ndarray, bool]:
    """Average the weights over windows, and stop when two in turn agree to ``tol`` posterior sds.

    When a window moves back against the one before, noise rather than distance is moving it: the
    step size is then halved and the window lengthened.
    """
    zeros = jax.tree.map(np.zeros_like, weights)
    # NumPyro's Adam keeps a step count, then each weight and its two moments, in order of name.
    moments = [
        part
        for _, value in sorted(weights._asdict().items())
        for part in (value, 0 * value, 0 * value)
    ]
    optimiser, pacer = [np.int64(0), *moments], Pacer(_CHUNK)
    rate, window, elbos, last_move = 0.05, _WINDOW, np.zeros(0), None
    while len(elbos) < max_iter:
        state, length = State(optimiser, zeros), min(window, max_iter - len(elbos))
        end = len(elbos) + length
        while len(elbos) < end:
            done, (state, values) = pacer.run(
                lambda n: _steps(
                    target.density,
                    frame,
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
        before, weights, optimiser = (
            weights,
            Weights(*(part / length for part in state.total)),
            state.optimiser,
        )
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
    init: Any = None,
) -> Outcome:
    """The guide is full-rank by default, and low-rank above 400 parameters."""
    laplace.require_proper(problem, "SVI")
    for name, value, least in (("rank", rank, 1), ("draws", draws, 25), ("max_iter", max_iter, 1)):
        require_count(name, value, least)
    modes, pivot, climbs = laplace.find_modes(problem, rng, n_starts, init, progress)
    gaussian = modes[0].gaussian
    target = turns.windowed(problem, gaussian.center)
    kind, frame, weights = start_guide(guide, rank, gaussian, rng)
    data = (
        target.data
        if batch_size is None
        else _batches(problem, target, batch_size, gaussian.center, rng)
    )
    with progress_bar(progress, "SVI") as bar:
        weights, elbos, converged = _optimise(
            target, on_device(frame), weights, data, int(rng.integers(2**31)), max_iter, tol, bar
        )

    deviations = frame.deviation(
        weights, rng.standard_normal((laplace.CHAINS * draws, frame.noise_size(weights)))
    )
    log_weights = over_draws(
        _log_weight,
        deviations[:_K_HAT_DRAWS],
        frame,
        weights,
        target.data,
        static=(target.density,),
    )
    log_weights = np.where(np.isfinite(log_weights), log_weights, -1e300)
    # Equal weights have no tail to fit: the guide is exact.
    exact = np.ptp(log_weights) < 1e-4
    k_hat = 0.0 if exact else float(pareto.smooth(log_weights[None])[1][0])
    z = frame.position(weights, deviations).reshape(laplace.CHAINS, draws, -1)
    values, orders = laplace.aligned_draws(problem, z, pivot)
    importance = np.exp(log_weights - log_weights.max())
    frame_volume = gaussian.log_volume if frame.unit is None else np.log(frame.unit).sum()
    report = Report(
        "svi",
        converged,
        len(elbos),
        elbos + frame_volume + target.size * np.log(2 * np.pi) / 2,
        options={"guide": kind, "rank": rank, "batch_size": batch_size, "max_iter": max_iter},
        climbs=climbs,
        mode_scores=tuple(mode.log_mass for mode in modes),
        relabelled=laplace.share_relabelled(orders),
        orders=orders,
        pareto_k=k_hat,
        efficiency=float(importance.sum() ** 2 / (importance**2).sum() / len(importance)),
        narrowness=float(np.min(z.std((0, 1)) / np.linalg.norm(gaussian.factor, axis=1)))
        if gaussian.usable and kind != "full_rank"
        else 1.0,
    )
    return Outcome(laplace.mean_of(problem, values), values, report)
