"""One EM iteration for a lane of each of many mixtures. Every array ends with the lane axis.

It climbs the objective of `mixture.em` under flat or weak priors, on standardised complete rows. A
covariance is held as its axes and the variances along them, so that every structure takes the same
steps, and no step needs a factorisation: all the work is arithmetic along the lanes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.layouts import fold, once
from ppl_models.execution.runtime import compiled
from ppl_models.inference import em
from ppl_models.inference.em.step import Update
from ppl_models.observations.multivariate_normal import structures
from ppl_models.observations.multivariate_normal.structured_step import ANCHOR

# The most iterations in one call, and the rows in a block.
CHUNK, BLOCK = 32, 96
# Sums of up to so many terms are written out.
_UNROLLED = 4
_PER_LOGARITHM = 8

type Square = Float[Numbers, "*label column column lane"]
type Packed = Float[Numbers, "label entry lane"]


class Features(NamedTuple):
    """Each row's 1, values and products of two values, in blocks. Padding has weight zero."""

    by_row: Float[Numbers, "block row feature"]
    weighted: Float[Numbers, "block feature row"]
    weight: Float[Numbers, "block row"]
    n_blocks: Int[Numbers, ""]


class Candidates(NamedTuple):
    """Each lane's model. A covariance's axes are orthonormal once columns are times ``scale``.

    The priors are those of `pooled`, with zeros for flat ones. ``share`` is a label's part in the
    covariances' prior, which is less than 1 if they are tied, and ``extra_weight`` is what the
    weights' prior adds to each count. ``constant`` completes the log prior.
    """

    is_present: Bool[Numbers, "label lane"]
    equal_volume: Bool[Numbers, " lane"]
    equal_shape: Bool[Numbers, " lane"]
    spherical: Bool[Numbers, " lane"]
    diagonal: Bool[Numbers, " lane"]
    equal_axes: Bool[Numbers, " lane"]
    scale: Float[Numbers, "column lane"]
    floor: Float[Numbers, "column lane"]
    spike_floor: Float[Numbers, "column lane"]
    extra_weight: Float[Numbers, " lane"]
    loc_precision: Square
    total_precision: Square
    ridge: Square
    count: Float[Numbers, " lane"]
    share: Float[Numbers, " lane"]
    constant: Float[Numbers, " lane"]


class SpectralPoint(NamedTuple):
    """A point, on the scales along which it is extrapolated."""

    root_weight: Float[Numbers, "label lane"]
    loc: Float[Numbers, "label column lane"]
    log_variances: Float[Numbers, "label column lane"]
    axes: Square

    def packed(self) -> Packed:
        lanes = self.loc.shape[-1]
        return namespace(*self).concatenate([x.reshape(len(x), -1, lanes) for x in self], 1)

    @classmethod
    def of(cls, packed: Packed) -> "SpectralPoint":
        size = round(packed.shape[1] ** 0.5) - 1
        weight, loc, logs, axes = namespace(packed).split(packed, [1, 1 + size, 1 + 2 * size], 1)
        return cls(weight[:, 0], loc, logs, axes.reshape(len(axes), size, size, -1))


def _sum(terms: Array, axis: int) -> Array:
    return fold(jnp.add, terms, axis, _UNROLLED)


def _product(left: Square, right: Square) -> Square:
    if left.shape[-2] > _UNROLLED:
        return jnp.einsum("...ijl,...jkl->...ikl", left, right)
    return _sum(left[..., None, :] * right[..., None, :, :, :], -3)


def _transposed(matrices: Square) -> Square:
    return matrices.swapaxes(-2, -3)


def _times(matrices: Square, vectors: Array) -> Array:
    return _sum(matrices * vectors[..., None, :, :], -2)


def _outer(left: Array, right: Array) -> Square:
    return left[..., None, :] * right[..., None, :, :]


def _inverse(matrices: Square) -> tuple[Square, Array]:
    """The inverses and determinants' logarithms of positive definite matrices, by sweeping."""
    size = matrices.shape[-2]

    def sweep(swept: Square, i: Numbers) -> tuple[Square, Array]:
        unit, pivot = (jnp.arange(size) == i)[:, None], swept[..., i, i, :]
        column = jnp.where(unit, -1, swept[..., i, :])
        others = jnp.where(unit | unit[:, None], 0, swept)
        return others - _outer(column, column / pivot[..., None, :]), pivot

    swept, pivots = lax.scan(sweep, matrices, np.arange(size))
    return -swept, jnp.log(pivots).sum(0)


def _orthonormal(axes: Square) -> Square:
    """Gram and Schmidt's orthonormal columns."""

    def fix(axes: Square, i: Numbers) -> tuple[Square, None]:
        place, column = jnp.arange(axes.shape[2])[:, None], axes[:, :, i]
        column *= lax.rsqrt(_sum(column**2, 1))[:, None]
        shares = jnp.where(place > i, _sum(axes * column[:, :, None], 1), 0)
        return jnp.where(place == i, column[:, :, None], axes - _outer(column, shares)), None

    return lax.scan(fix, axes, np.arange(axes.shape[2]))[0]


def _crowding(models: Candidates, floor: Array, axes: Square, variances: Array) -> Array:
    """For each label, the largest ratio of a column's floor to its variance given the others."""
    precisions = models.scale**2 * _times(axes**2, 1 / variances)
    return jnp.where(models.is_present, fold(jnp.maximum, floor * precisions, 1, _UNROLLED), 0)


def _lift(models: Candidates, axes: Square, variances: Array) -> Float[Array, "label 1 lane"]:
    """The factor by which each volume must rise to respect the floor."""
    factor = jnp.maximum(_crowding(models, models.floor, axes, variances), 1)
    return jnp.where(models.equal_volume, factor.max(0), factor)[:, None]


class _Extrapolation(NamedTuple):
    """The `Packing` of points."""

    models: Candidates

    def pack(self, value: Packed) -> Packed:
        return value

    def unpack(self, packed: Packed) -> Packed:
        root, loc, logs, axes = SpectralPoint.of(packed)
        axes = _orthonormal(axes)
        logs += jnp.log(_lift(self.models, axes, jnp.exp(logs)))
        return SpectralPoint(jnp.abs(root) * lax.rsqrt((root**2).sum(0)), loc, logs, axes).packed()


def _expect(
    rows: Features,
    is_weighted: bool,
    n_labels: int,
    coefficients: Float[Array, "label feature lane"],
) -> tuple[Float[Array, " lane"], Float[Array, "label feature lane"]]:
    """The log-likelihood and the sums of the features under the first ``n_labels`` labels."""
    room, n_features, n_lanes = coefficients.shape
    flat = once(coefficients[:n_labels].swapaxes(0, 1).reshape(n_features, -1))

    def add(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        log_joint = (rows.by_row[i] @ flat).reshape(-1, n_labels, n_lanes)
        top = once(fold(jnp.maximum, log_joint, 1))
        shifted = once(jnp.exp(jnp.maximum(log_joint - top[:, None], -200)))
        total, weight = once(fold(jnp.add, shifted, 1)), rows.weight[i][:, None]
        if is_weighted:
            score = (weight * (top + jnp.log(total))).sum(0)
        else:
            factors = jnp.where(weight > 0, total, 1).reshape(_PER_LOGARITHM, -1, n_lanes)
            tops = (weight * top).reshape(factors.shape)
            score = (fold(jnp.add, tops) + jnp.log(fold(jnp.multiply, factors))).sum(0)
        shares = (shifted * once(1 / total)[:, None]).reshape(len(total), -1)
        return totals[0] + score, totals[1] + rows.weighted[i] @ shares

    score, sums = lax.fori_loop(0, rows.n_blocks, add, (jnp.zeros(n_lanes), jnp.zeros_like(flat)))
    sums = sums.reshape(n_features, n_labels, n_lanes).swapaxes(0, 1)
    return score, jnp.pad(sums, ((0, room - n_labels), (0, 0), (0, 0)))


def update(packed: Packed, models: Candidates, rows: Features, is_weighted: bool) -> Update:
    """Score the points and improve them. A point with a collapsed covariance scores NaN."""
    root, loc, logs, axes = SpectralPoint.of(packed)
    size, is_present, variances = loc.shape[1], models.is_present, jnp.exp(logs)
    scaled = models.scale[:, None] * axes
    precision = once(_product(scaled / variances[:, None], _transposed(scaled)))
    log_weight, log_determinant = jnp.log(jnp.maximum(root**2, 1e-300)), _sum(logs, 1)

    (i, j), linear = np.triu_indices(size), _times(precision, loc)
    constant = log_weight - (log_determinant + _sum(linear * loc, 1)) / 2
    coefficients = [
        jnp.where(is_present, constant, -1e300)[:, None],
        linear,
        precision[:, i, j] * np.where(i == j, -0.5, -1)[:, None],
    ]
    # The rows are read for only as many labels as some lane has, in a few sizes.
    sizes = np.unique(np.ceil(len(root) * np.array([1, 2, 3]) / 3).astype(int))
    score, sums = lax.switch(
        (is_present.any(1).sum() > sizes).sum(),
        [functools.partial(_expect, rows, is_weighted, size) for size in sizes.tolist()],
        jnp.concatenate(coefficients, 1),
    )
    position = np.zeros((size, size), int)
    position[i, j] = position[j, i] = 1 + size + np.arange(len(i))
    count, first, square = sums[:, 0], sums[:, 1 : 1 + size], sums[:, position]

    share = is_present * models.share
    members, pooled = share.sum(0) + 1, (share[:, None, None] * precision).sum(0)
    curvature = (count + ANCHOR)[:, None, None] * precision + models.loc_precision
    inverses, log_determinants = _inverse(
        jnp.concatenate([curvature, ((pooled + models.total_precision) / members)[None]])
    )
    pull = _sum(_times(models.loc_precision, loc) * loc, 1)
    each = is_present * (models.extra_weight * log_weight - pull / 2)
    each -= share * models.count * log_determinant / 2
    log_prior = each.sum(0) + models.constant - models.count * members * log_determinants[-1] / 2
    log_prior -= _sum(_sum(models.ridge * pooled, 0), 0) / 2
    is_spike = _crowding(models, models.spike_floor, axes, variances).max(0) > 0.9

    weights = is_present * (count + models.extra_weight)
    new_loc = once(_times(inverses[:-1], _times(precision, first + ANCHOR * loc)))
    cross = _outer(new_loc, first - count[:, None] * new_loc / 2)
    scatter = square - cross - _transposed(cross)
    scatter += share[:, None, None] * (models.ridge + models.count * inverses[-1])
    along = once(_product(_transposed(scaled), once(_product(once(scatter), scaled))))
    axes, variances = _maximise_covariances(models, count + share * models.count, along, axes, logs)
    better = SpectralPoint(jnp.sqrt(weights / weights.sum(0)), new_loc, variances, axes)
    objective = jnp.where(is_spike, jnp.nan, score + log_prior)
    return Update(objective, score, {"point": once(better.packed())})


def _maximise_covariances(
    models: Candidates, count: Array, scatter: Square, axes: Square, logs: Array
) -> tuple[Square, Array]:
    """Better axes and log variances, given the scatter along the present axes."""
    own, variances, count = np.arange(axes.shape[1]), jnp.exp(logs), count + ANCHOR
    scatter += ANCHOR * variances[:, None] * np.eye(len(own))[..., None]
    turned, squares = structures.rotated(axes, scatter, variances, together=models.equal_axes)
    turned = once(jnp.where(models.diagonal, axes, turned))
    squares = once(jnp.where(models.diagonal, scatter[:, own, own], squares))
    least = count[:, None] * _times(_transposed(turned) ** 2, models.floor * models.scale**2)
    best = structures.best_variances(
        jnp.maximum(squares, least),
        count,
        jnp.exp(_sum(logs, 1) / len(own)),
        equal_volume=models.equal_volume,
        equal_shape=models.equal_shape,
        spherical=models.spherical,
    )
    lift = _lift(models, turned, once(best))
    best_logs = once(jnp.log(best * lift))
    # Only on the floor can the step do harm, and there it is not taken if it would.
    losses = count[:, None] * (best_logs - logs) + squares / (best * lift)
    losses -= scatter[:, own, own] / variances
    is_on_floor = ((squares < least) | (lift > 1)).any((0, 1))
    stays = is_on_floor & (losses.sum((0, 1)) > 0)
    return jnp.where(stays, axes, turned), jnp.where(stays, logs, best_logs)


def _iterate(
    is_weighted: bool,
    state: em.State,
    models: Candidates,
    remaining: Int[Array, " lane"],
    rows: Features,
    controls: em.Controls,
) -> tuple[em.State, Int[Array, " lane"], Float[Array, "iteration 2 lane"]]:
    type Loop = tuple[Array, em.State, Array, Array]

    def is_going(loop: Loop) -> Array:
        _, state, done, _ = loop
        return (done < remaining) & ~state.converged & ~state.failed

    def iteration(loop: Loop) -> Loop:
        i, state, done, scores = loop
        step = update(state.upcoming["point"], models, rows, is_weighted)
        after = em.advance(state, step, {"point": _Extrapolation(models)}, controls)
        state = jax.tree.map(functools.partial(jnp.where, is_going(loop)), after, state)
        scores = scores.at[i].set(jnp.stack([state.objective, state.log_likelihood]))
        return i + 1, state, done + is_going(loop), scores

    start = jnp.asarray(0), state, 0 * remaining, jnp.zeros((CHUNK, 2, len(remaining)))
    return lax.while_loop(lambda loop: is_going(loop).any(), iteration, start)[1:]


# Makes each lane's ``remaining`` iterations, or as many as it needs to converge. Returns the
# states, the numbers of iterations made, and the objective and log-likelihood of each.
iterate = compiled(_iterate)
