"""The three arithmetics in which one forward recursion runs: scaled, logarithmic and max-sum.

Scaled probabilities are fastest, and exact to rounding while every transition probability exceeds
`smallest_scalable`: whatever underflows is then outweighed at the next step by mass from the
leading state. Below that bound, and so with structural zeros, the logarithmic one takes over.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from ppl_models.core import layouts
from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import fold
from ppl_models.execution import hardware

type Vector = Float[Array, "state lane"]
type Matrix = Float[Array, "state state #lane"]

# From this many states a matrix product beats unrolled multiply-adds.
MANY_STATES = 20
# Up to this many, comparing with each state along the lanes beats looking one up in each lane.
_FEW_STATES = 6


def once[Tree](value: Tree) -> Tree:
    """`layouts.once`, except on an accelerator, where each barrier would cost a further launch."""
    return value if hardware.sizes().lane_steps else layouts.once(value)


def product(a: Array, b: Array) -> Array:
    """``a @ b``, without the rounding of float32 to ten bits that is a GPU's default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def smallest_scalable(dtype: DTypeLike) -> float:
    """The log of the smallest transition probability that scaled arithmetic handles exactly."""
    return math.log(jnp.finfo(dtype).tiny) / 3


def tolerance(dtype: DTypeLike, *, is_joined: bool = False) -> float:
    """How closely the messages on the two sides of a cut must agree.

    One that comes from a lane's matrix has gathered the rounding of the whole lane.
    """
    return float(jnp.finfo(dtype).eps) ** (0.5 if is_joined else 0.8)


def is_large(matrix: Matrix) -> bool:
    """Whether all lanes share the matrix, and it is large enough for a matrix product to pay."""
    return len(matrix) >= MANY_STATES and matrix.shape[-1] == 1


def vector_times(vector: Vector, matrix: Matrix) -> Vector:
    """Return each lane's ``vector @ matrix``."""
    if is_large(matrix):
        return product(matrix[..., 0].T, vector)
    if len(matrix) >= MANY_STATES:
        return (vector[:, None] * matrix).sum(0)
    return functools.reduce(
        jnp.add, [weight * row for weight, row in zip(vector, matrix, strict=True)]
    )


def chosen(matrix: Matrix, state: Int[Array, " lane"]) -> Vector:
    """``matrix[state[lane], :, lane]``."""
    if len(matrix) > _FEW_STATES:
        return jnp.take_along_axis(matrix, state[None, None], 0, mode="promise_in_bounds")[0]
    rows = jnp.broadcast_to(matrix[0], (matrix.shape[1], len(state)))
    for i in range(1, len(matrix)):
        rows = jnp.where(state == i, matrix[i], rows)
    return rows


def largest(scores: Vector) -> Int[Array, " lane"]:
    """The first state with the highest score."""
    scores = once(scores)
    states = jnp.arange(len(scores), dtype=jnp.int32)[:, None]
    return -fold(
        jnp.maximum,
        jnp.where(scores == once(fold(jnp.maximum, scores)), -states, 1 - len(scores)),
    )


class Scaled:
    """Messages are proportional to probabilities, and are rescaled by the step that reads them."""

    zero, one = 0.0, 1.0
    plus, times = staticmethod(jnp.add), staticmethod(jnp.multiply)
    from_log = staticmethod(jnp.exp)
    to_log = staticmethod(jnp.log)

    @staticmethod
    def to_finite_log(message: Array) -> Array:
        return jnp.maximum(jnp.log(message), IMPOSSIBLE)

    @staticmethod
    def to_probability(message: Vector) -> Vector:
        return message * (1 / fold(jnp.add, message))

    @staticmethod
    def predict(message: Vector, matrix: Matrix) -> Vector:
        return vector_times(message, matrix) * (1 / fold(jnp.add, message))

    @staticmethod
    def condition(predicted: Vector, log_emission: Vector) -> tuple[Vector, Float[Array, " lane"]]:
        shift = once(fold(jnp.maximum, log_emission))
        joint = once(predicted * jnp.exp(log_emission - shift))
        return joint, shift + jnp.log(fold(jnp.add, joint))

    @staticmethod
    def negligible(dtype: DTypeLike) -> float:
        """A probability that the next move's mass from the leading state wholly outweighs."""
        return float(jnp.finfo(dtype).tiny) ** 0.6

    @classmethod
    def agree(cls, a: Vector, b: Vector, within: float) -> Bool[Array, "state lane"]:
        a, b = cls.to_probability(a), cls.to_probability(b)
        return ~(jnp.abs(a - b) > within * a + cls.negligible(a.dtype))


class Logarithmic:
    """Messages are log-probabilities."""

    zero, one = IMPOSSIBLE, 0.0
    times = staticmethod(jnp.add)
    to_probability = staticmethod(jnp.exp)

    @staticmethod
    def from_log(log_probability: Array) -> Array:
        return jnp.maximum(log_probability, IMPOSSIBLE)

    to_finite_log = from_log

    @staticmethod
    def to_log(message: Array) -> Array:
        return message

    @staticmethod
    def plus(a: Array, b: Array) -> Array:
        return jnp.logaddexp(a, b)

    @staticmethod
    def total(parts: Array) -> Array:
        shift = once(fold(jnp.maximum, parts))
        return shift + jnp.log(fold(jnp.add, once(jnp.exp(parts - shift))))

    @classmethod
    def predict(cls, message: Vector, matrix: Matrix) -> Vector:
        return cls.total(message[:, None] + matrix)

    @classmethod
    def condition(
        cls, predicted: Vector, log_emission: Vector
    ) -> tuple[Vector, Float[Array, " lane"]]:
        joint = once(jnp.maximum(predicted + log_emission, IMPOSSIBLE))
        total = once(cls.total(joint))
        return joint - total, total

    @staticmethod
    def agree(a: Vector, b: Vector, within: float) -> Bool[Array, "state lane"]:
        close = ~(jnp.abs(a - b) > within * (1 + jnp.abs(a)))
        return close | (jnp.maximum(a, b) < IMPOSSIBLE / 2)


class MaxSum(Logarithmic):
    """Messages are the log-probability of the best path into each state, less the best of all."""

    @staticmethod
    def plus(a: Array, b: Array) -> Array:
        return jnp.maximum(a, b)

    @staticmethod
    def total(parts: Array) -> Array:
        return fold(jnp.maximum, parts)


type Arithmetic = type[Scaled] | type[Logarithmic]
