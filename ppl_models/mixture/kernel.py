"""One pass over the rows: the log-likelihood, each path's moments, and the gradient they imply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ppl_models.core.arrays import static
from ppl_models.core.layouts import fold, once
from ppl_models.core.parameters.covariances import whitener
from ppl_models.mixture import forms
from ppl_models.mixture.forms import ByPath
from ppl_models.mixture.layers import Gaussians, Matrix
from ppl_models.observations.multivariate_normal import WeightedMoments

# Rows share a logarithm. Each sum is at most 4,096, so their product fits even single precision.
_PER_LOGARITHM = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Blocks:
    """Rows in cache-sized blocks, of which those in the range ``used`` count.

    Complete rows are ``[column, block, row]``. Rows with NaN are ``[column, block, tile, row]``,
    and those of a tile lack the same columns. Padding has ``weight`` zero. ``label`` is a row's
    known first-layer component, of ``n_labels``, or -1. Paths' means are measured from ``origin``.
    """

    y: Float[Matrix, "column block ... row"]
    weight: Float[Matrix, "block ... row"]
    label: Int[Matrix, "block ... row"] | None
    origin: Float[Matrix, " column"]
    used: Int[Matrix, " 2"]
    n_labels: int = static()
    weighted: bool = static()
    quadratic: bool = static()

    @property
    def has_gaps(self) -> bool:
        return self.y.ndim == 4

    def at(self, i: Array | int) -> tuple[Array, Array, Array | None]:
        def block(part: Matrix, axis: int = 0) -> Array:
            return lax.dynamic_index_in_dim(part, i, axis, keepdims=False)

        y = jnp.moveaxis(block(self.y, 1), 0, -2) - self.origin[:, None]
        return once(y), block(self.weight), jax.tree.map(block, self.label)


def normalise(
    log_joint: ByPath, label: Array | None, n_labels: int
) -> tuple[ByPath, Float[Array, " row"], Float[Array, " row"]]:
    """The joint densities over each row's largest, their sums, and the log of that largest."""
    if label is not None:
        owner = jnp.arange(len(log_joint))[:, None] // (len(log_joint) // n_labels)
        log_joint = jnp.where((label < 0) | (label == owner), log_joint, -jnp.inf)
    top = once(_over_paths(jnp.maximum, lax.stop_gradient(log_joint)))
    shifted = once(jnp.exp(log_joint - top))
    return shifted, once(_over_paths(jnp.add, shifted)), top


def _over_paths(combine: Any, values: ByPath) -> Float[Array, " row"]:
    return fold(combine, values, most=32)


def _pass(paths: Gaussians, rows: Blocks, key: Array | None) -> tuple[Array, WeightedMoments]:
    def visit(form: Any, y: Array, weight: Array, label: Array | None, luck: Any) -> Any:
        log_joint, work = form.score(y)
        shifted, total, top = normalise(log_joint, label, rows.n_labels)
        if rows.weighted or len(total) % _PER_LOGARITHM:
            score = jnp.where(weight > 0, weight * (top + jnp.log(total)), 0).sum()
        else:
            factors = jnp.where(weight > 0, total, 1).reshape(_PER_LOGARITHM, -1)
            score = (weight * top).sum() + jnp.log(_over_paths(jnp.multiply, factors)).sum()
        if luck is not None:
            chosen = (jnp.cumsum(shifted, 0)[:-1] <= luck * total).sum(0)
            shifted = total * (jnp.arange(len(shifted))[:, None] == chosen)
        return score, form.sums(work, shifted * once(weight / total))

    def tile(y: Array, *rest: Any) -> tuple[Array, WeightedMoments]:
        form = forms.exact_form(paths, ~jnp.isnan(y[:, 0]))
        score, sums = visit(form, y, *rest)
        return score, form.moments(sums)

    shared = (forms.Quadratic if rows.quadratic else forms.exact_form)(paths)

    @jax.jit
    def block(i: Array) -> Any:
        shape = rows.weight.shape[1:]
        luck = None if key is None else jax.random.uniform(jax.random.fold_in(key, i), shape)
        if rows.has_gaps:
            return jax.tree.map(lambda part: part.sum(0), jax.vmap(tile)(*rows.at(i), luck))
        return visit(shared, *rows.at(i), luck)

    score, sums = lax.fori_loop(
        rows.used[0],
        rows.used[1],
        lambda i, totals: jax.tree.map(jnp.add, totals, block(i)),
        jax.tree.map(jnp.zeros_like, block.eval_shape(rows.used[0])),
    )
    return score, sums if rows.has_gaps else shared.moments(sums)


def _as_read(paths: Gaussians, rows: Blocks) -> Gaussians:
    return paths.dense() if rows.quadratic and paths.loadings.shape[2] else paths


def expectations(
    paths: Gaussians, rows: Blocks, key: Array | None = None
) -> tuple[Array, WeightedMoments]:
    """The log-likelihood and the E-step. With a ``key``, each row's path is drawn, not averaged."""
    read = _as_read(paths, rows)
    score, moments = _pass(read, rows, key)
    return score, moments if read is paths else forms.with_factors(paths, moments)


def log_likelihood(paths: Gaussians, rows: Blocks) -> Float[Array, ""]:
    """The weighted total. Its gradient costs no second pass, and holds the rows constant."""
    return _log_likelihood(_as_read(paths, rows), rows)


@jax.custom_jvp
def _log_likelihood(paths: Gaussians, rows: Blocks) -> Array:
    return _pass(paths, rows, None)[0]


@_log_likelihood.defjvp
def _by_fishers_identity(primals: tuple[Gaussians, Blocks], tangents: Any) -> tuple[Array, Array]:
    paths, rows = primals
    score, moments = _pass(paths, rows, None)
    count = moments.count
    if paths.is_dense:
        whiten = whitener(paths.noise)[0]
        precision = whiten.mT @ whiten
        slopes = precision @ moments.cross
        noise = precision @ (moments.square - count[:, None, None] * paths.noise) @ precision / 2
    else:
        shocks = moments.minus(forms.slopes_of(paths))
        slopes = shocks.cross / paths.noise[..., None]
        noise = (shocks.square / paths.noise - count[:, None]) / paths.noise / 2
    gradient = Gaussians(count, slopes[..., 0], slopes[..., 1:], noise)
    changes = [(g * t).sum() for g, t in zip(gradient, tangents[0], strict=True)]
    return score, sum(changes[1:], changes[0])


def describe_rows(
    describe: Callable[[Any, Any, ByPath, Array], Array],
    form: Any,
    y: Float[Array, "column row"],
    label: Array | None = None,
    n_labels: int = 1,
) -> Float[Array, "... row"]:
    """``describe(form, work, responsibilities, log densities)`` for one block or tile."""
    log_joint, work = form.score(y)
    shifted, total, top = normalise(log_joint, label, n_labels)
    return describe(form, work, shifted / total, top + jnp.log(total))


def per_row(
    describe: Callable[[Any, Any, ByPath, Array], Float[Array, "quantity row"]],
    paths: Gaussians,
    rows: Blocks,
) -> Float[Array, "cell quantity"]:
    """`describe_rows` for every cell of the blocks, in order."""
    shared = forms.exact_form(paths)

    def tile(y: Array, label: Array | None) -> Array:
        form = forms.exact_form(paths, ~jnp.isnan(y[:, 0])) if rows.has_gaps else shared
        return describe_rows(describe, form, y, label, rows.n_labels).T

    @jax.jit
    def block(i: Array) -> Array:
        y, _, label = rows.at(i)
        return (jax.vmap(tile) if rows.has_gaps else tile)(y, label)

    like = block.eval_shape(rows.used[0])
    results = lax.fori_loop(
        rows.used[0],
        rows.used[1],
        lambda i, results: results.at[i].set(block(i)),
        jnp.zeros((len(rows.weight), *like.shape), like.dtype),
    )
    return results.reshape(-1, like.shape[-1])
