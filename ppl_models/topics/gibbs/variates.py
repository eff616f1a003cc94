"""Log-gamma and Dirichlet variates without loops, which are many times faster than JAX's own."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_models.core.layouts import once


def log_rising(start: Array, count: Array) -> Array:
    """log Gamma(start + count) - log Gamma(start), to 1e-6, by Stirling's series three steps on."""

    def series(x: Array) -> Array:
        inverse = 1 / (x + 3)
        tail = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
        return (x + 2.5) * jnp.log(x + 3) + tail

    end = start + count
    steps = start * (start + 1) * (start + 2) / (end * (end + 1) * (end + 2))
    return series(end) - series(start) - count + jnp.log(steps)


def log_gamma_variates(key: Array, shape: Float[Array, "row entry"]) -> Float[Array, "row entry"]:
    """The logs of Gamma(shape) variates, as log Gamma(shape + 1) - Exponential(1) / shape.

    Marsaglia and Tsang's method accepts over 95% of its tries. The at most one variate in 400 that
    fails twice takes the value at which a try is centred.
    """
    shape = shape.astype(jnp.float32)
    uniform = once(jax.random.uniform(key, (5, *shape.shape), jnp.float32, 1e-7, 1 - 1e-7))
    centre, found = shape + 2 / 3, jnp.zeros_like(shape)
    for i in (0, 2):
        normal = 2**0.5 * jax.lax.erf_inv(2 * uniform[i] - 1)
        step = jnp.maximum(normal / jnp.sqrt(9 * centre), -0.999)
        log_cube = 3 * jnp.log1p(step)
        excess = log_cube - step * (3 + step * (3 + step))
        found = jnp.where(
            jnp.log(uniform[i + 1]) < normal**2 / 2 + centre * excess, log_cube, found
        )
    return once(jnp.log(centre) + found + jnp.log(uniform[4]) / shape)


def dirichlet_variates(key: Array, concentration: Array, axis: int) -> Array:
    """Entries without concentration are zero, and so is a row that has none."""
    is_free = concentration > 0
    logs = log_gamma_variates(key, jnp.where(is_free, concentration, 1))
    logs = jnp.where(is_free, logs, -1e30)
    weights = once(jnp.exp(jnp.maximum(logs - logs.max(axis, keepdims=True), -40)) * is_free)
    return weights / jnp.maximum(weights.sum(axis, keepdims=True), 1e-30)
