"""Log-gamma and Dirichlet variates without loops, which are many times faster than JAX's own."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.layouts import once


def log_rising(start: Array, count: Numbers) -> Array:
    """log Gamma(start + count) - log Gamma(start), to 1e-6, by Stirling's series three steps on."""

    def series(x: Array) -> Array:
        inverse = 1 / (x + 3)
        tail = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
        return (x + 2.5) * jnp.log(x + 3) + tail

    end = start + count
    steps = start * (start + 1) * (start + 2) / (end * (end + 1) * (end + 2))
    return series(end) - series(start) - count + jnp.log(steps)


def normal_variates(uniform: Array) -> Array:
    return 2**0.5 * lax.erf_inv(2 * uniform - 1)


def log_gamma_variates(
    uniform: Float[Array, "5 row entry"], shape: Float[Array, "row entry"]
) -> Float[Array, "row entry"]:
    """The logs of Gamma(shape) variates, as log Gamma(shape + 1) - Exponential(1) / shape.

    Marsaglia and Tsang's method accepts over 95% of its tries. The at most one variate in 400 that
    fails twice takes the value at which a try is centred. A shape of zero gives minus infinity.
    """
    shape = shape.astype(uniform.dtype)
    centre, normal = shape + 2 / 3, once(normal_variates(uniform[:2]))
    step = jnp.maximum(normal / jnp.sqrt(9 * centre), -0.999)
    log_cube = 3 * jnp.log1p(step)
    excess = log_cube - step * (3 + step * (3 + step))
    tries = once(
        jnp.where(jnp.log(uniform[2:4]) < normal**2 / 2 + centre * excess, log_cube, jnp.nan)
    )
    found = jnp.where(jnp.isnan(tries[0]), jnp.where(jnp.isnan(tries[1]), 0, tries[1]), tries[0])
    return once(jnp.log(centre) + found + jnp.log(uniform[4]) / shape)


def shares(logs: Float[Array, "row entry"], axis: int) -> Float[Array, "row entry"]:
    """Gamma variates over their total, which are Dirichlet. Only minus infinity gives zero."""
    lowered = jnp.maximum(logs - logs.max(axis, keepdims=True), -40)
    weights = once(jnp.where(logs > -jnp.inf, jnp.exp(lowered), 0))
    return weights / jnp.maximum(weights.sum(axis, keepdims=True), 1e-30)
