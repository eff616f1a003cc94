"""The logarithms of the entries of ``exp(Q t)``, for generators ``Q`` and many lengths ``t``.

Everything rests on uniformisation. With ``fastest`` the largest rate of leaving a state,
``R = I + Q / fastest`` is a transition matrix, and

    exp(Q t) = sum over n of Poisson(n | fastest * t) * R^n.

No term is negative, so nothing cancels: the smallest entries are as accurate as the largest, an
impossible move is exactly zero, and repeated eigenvalues are nothing special. A length beyond the
reach of the series is halved until it is within it, and the result is squared as often. The last
squarings of a very long span are done in logarithms, where the chance of a stay cannot underflow.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int
from scipy.special import gammaln

from ppl_models.core.arrays import IMPOSSIBLE, safe_log
from ppl_models.core.layouts import fold, once, turned

# With the spans last, arithmetic on small matrices vectorises.
type Stacked = Float[Array, "state state span"]
type Square = Callable[[Stacked], Stacked]

# The largest ``fastest * t`` for the series. The Poisson's tail beyond `_TERMS` is then below
# rounding, and a term more for each state gives the same accuracy to the most distant entry.
_REACH, _TERMS = 15.0, 58
# Where every span has its own generator, a short series with some squarings takes fewer products.
_SQUARINGS, _SHORT_TERMS = 5, 16
# This many squarings past the reach leave the chance of any stay above 1e-105.
_PLAIN_SQUARINGS = 4
# A longer span, of over 1e20 times the shortest mean stay, is taken to be that long.
_MOST_SQUARINGS = 64


def log_exponentials(
    generators: Float[Array, "generator state state"],
    lengths: Float[Array, " span"],
    which: Int[Array, " span"] | None,
) -> Stacked:
    """``log exp(generators[which] * lengths)``, with `IMPOSSIBLE` for the logarithm of zero.

    Without ``which`` there is a generator for each length. Each row of a generator sums to zero.
    """
    identity = np.eye(generators.shape[-1])
    fastest = lax.stop_gradient(-generators.diagonal(0, 1, 2).min(-1))
    fastest = jnp.where(fastest > 0, fastest, 1)
    # Adding before dividing leaves no diagonal entry below zero.
    jumps = (generators + fastest[:, None, None] * identity) / fastest[:, None, None]
    means = lax.stop_gradient((fastest if which is None else fastest[which]) * lengths)
    halvings = jnp.ceil(jnp.log2(jnp.fmax(means / _REACH, 1))).clip(max=_MOST_SQUARINGS)
    means = once(jnp.minimum(means * 0.5**halvings, 1.01 * _REACH))
    within = _each_alone(jumps, means) if which is None else _sharing_powers(jumps, means, which)
    plain = _squared(_square, within, halvings.clip(max=_PLAIN_SQUARINGS))
    return _squared(_square_in_logs, safe_log(plain), halvings - _PLAIN_SQUARINGS)


def _sharing_powers(
    jumps: Float[Array, "generator state state"],
    means: Float[Array, " span"],
    which: Int[Array, " span"],
) -> Stacked:
    """The series for all the spans as one product, of the powers of R and the Poisson weights."""
    n_generators, n_states = jumps.shape[:2]
    orders = np.arange(_TERMS + n_states)[:, None]
    weights = jnp.exp(orders * safe_log(means) - means - gammaln(orders + 1))

    def next_power(power: Array, _: None) -> tuple[Array, Array]:
        return (power[..., None] * jumps[:, None]).sum(-2), power

    identities = jnp.broadcast_to(np.eye(n_states), jumps.shape)
    _, powers = lax.scan(next_power, identities, length=len(orders))
    sums = (powers.reshape(len(orders), -1).T @ weights).reshape(*jumps.shape, -1)
    return fold(jnp.add, jnp.where(which == np.arange(n_generators)[:, None, None, None], sums, 0))


def _each_alone(jumps: Float[Array, "span state state"], means: Float[Array, " span"]) -> Stacked:
    """The series at a fraction of each length, by Horner's rule in the fourth power of R."""
    means = means / 2**_SQUARINGS
    powers = [np.eye(jumps.shape[-1])[..., None], once(turned(jumps, (1, 2, 0)) * means)]
    for _ in range(3):
        powers.append(_product(powers[-1], powers[1]))
    blocks = [
        sum(powers[n] / math.factorial(first + n) for n in range(4))
        for first in range(0, _SHORT_TERMS, 4)
    ]
    series = functools.reduce(lambda later, own: own + _product(later, powers[4]), blocks[::-1])
    part = jnp.exp(-means) * jnp.asarray(series)
    return lax.scan(lambda part, _: (_product(part, part), None), part, length=_SQUARINGS)[0]


def _multiplied(left: Stacked, right: Stacked) -> Stacked:
    return once(fold(jnp.add, left[:, :, None] * right, 1))


def _product_pulled_back(
    factors: tuple[Stacked, Stacked], weights: Stacked
) -> tuple[Stacked, Stacked]:
    """The gradient is two more products, which is faster than what differentiation would make."""
    left, right = (factor.swapaxes(0, 1) for factor in factors)
    return _multiplied(weights, right), _multiplied(left, weights)


_product = jax.custom_vjp(_multiplied)
_product.defvjp(lambda *factors: (_multiplied(*factors), factors), _product_pulled_back)


def _square(matrices: Stacked) -> Stacked:
    return _multiplied(matrices, matrices)


def _square_in_logs(logs: Stacked) -> Stacked:
    squares = jax.nn.logsumexp(logs[:, :, None] + logs, 1)
    # Each squaring would otherwise double the rounding error in the sums of the rows.
    return jnp.maximum(squares - jax.nn.logsumexp(squares, 1, keepdims=True), IMPOSSIBLE)


def _round(square: Square, times: Array, done: Array, matrices: Stacked) -> Stacked:
    """Square the matrices of those spans that need more squarings than are ``done``."""
    return jnp.where(done < times, square(matrices), matrices)


def _rounds(square: Square, matrices: Stacked, times: Array, count: Array) -> Stacked:
    return lax.fori_loop(0, count, functools.partial(_round, square, times), matrices)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _squared(square: Square, matrices: Stacked, times: Float[Array, " span"]) -> Stacked:
    """Square each span's matrix its number of ``times``, which is usually zero."""
    return _rounds(square, matrices, times, times.max().astype(int))


def _squared_with_inputs(
    square: Square, matrices: Stacked, times: Array
) -> tuple[Stacked, tuple[Stacked, Array]]:
    return _rounds(square, matrices, times, times.max().astype(int)), (matrices, times)


def _squared_pulled_back(
    square: Square, inputs: tuple[Stacked, Array], weights: Stacked
) -> tuple[Stacked, None]:
    """Reverse mode cannot follow a loop of unknown length, so each round's input is made again."""
    matrices, times = inputs
    count = times.max().astype(int)

    def back(i: Array, weights: Stacked) -> Stacked:
        done = count - 1 - i
        before = _rounds(square, matrices, times, done)
        return jax.vjp(functools.partial(_round, square, times, done), before)[1](weights)[0]

    return lax.fori_loop(0, count, back, weights), None


_squared.defvjp(_squared_with_inputs, _squared_pulled_back)
