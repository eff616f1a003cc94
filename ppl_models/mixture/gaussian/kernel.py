"""One pass over the rows: the log-likelihood, each path's moments, and the gradient they imply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ppl_models.core.arrays import static
from ppl_models.core.layouts import fold, once
from ppl_models.core.parameters.base import Numbers
from ppl_models.core.parameters.covariances import whitener
from ppl_models.mixture.gaussian import forms
from ppl_models.mixture.gaussian.forms import ByPath, ExactForm, Form
from ppl_models.mixture.gaussian.paths import Gaussians
from ppl_models.observations.multivariate_normal import WeightedMoments

# This many rows' densities are multiplied before one logarithm is taken. Each scaled density is at
# most the number of paths, 4,096, so the product fits even single precision.
_PER_LOGARITHM = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Blocks:
    """Rows in cache-sized blocks, of which those in the range ``used`` count.

    Complete rows are ``[column, block, row]``. Rows with NaN are ``[column, block, tile, row]``,
    and those of a tile lack the same columns. Padding has ``weight`` zero. ``label`` is a row's
    known first-layer component, of ``n_labels``, or -1. Paths' means are measured from ``origin``.
    """

    y: Float[Numbers, "column block ... row"]
    weight: Float[Numbers, "block ... row"]
    label: Int[Numbers, "block ... row"] | None
    origin: Float[Numbers, " column"]
    used: Int[Numbers, " 2"]
    n_labels: int = static()
    weighted: bool = static()
    quadratic: bool = static()

    @property
    def has_missing(self) -> bool:
        return self.y.ndim == 4

    def at(self, i: Array | int) -> tuple[Array, Array, Array | None]:
        """Return one block's rows, measured from the origin, with their weights and labels."""

        def block(part: Numbers, axis: int = 0) -> Array:
            return lax.dynamic_index_in_dim(part, i, axis, keepdims=False)

        y = jnp.moveaxis(block(self.y, 1), 0, -2) - self.origin[:, None]
        return once(y), block(self.weight), jax.tree.map(block, self.label)


def normalise(
    log_joint: ByPath, label: Array | None, n_labels: int
) -> tuple[ByPath, Float[Array, " row"], Float[Array, " row"]]:
    """Exponentiate log joint densities without overflow, ruling out paths that a label forbids.

    Returns ``exp(log_joint - top)``, its sum over the paths, and ``top``, which is each row's
    largest log density.
    """
    if label is not None:
        owner = jnp.arange(len(log_joint))[:, None] // (len(log_joint) // n_labels)
        log_joint = jnp.where((label < 0) | (label == owner), log_joint, -jnp.inf)
    top = once(_over_paths(jnp.maximum, lax.stop_gradient(log_joint)))
    shifted = once(jnp.exp(log_joint - top))
    return shifted, once(_over_paths(jnp.add, shifted)), top


def _over_paths(combine: Callable[[Array, Array], Array], values: ByPath) -> Float[Array, " row"]:
    return fold(combine, values, most=32)


def _pass(paths: Gaussians, rows: Blocks, key: Array | None) -> tuple[Array, WeightedMoments]:
    """Add up the log-likelihood and the moments, block by block."""

    def visit(
        form: Form[Any], y: Array, weight: Array, label: Array | None, uniform: Array | None
    ) -> tuple[Array, Numbers]:
        log_joint, work = form.score(y)
        shifted, total, top = normalise(log_joint, label, rows.n_labels)
        if rows.weighted or len(total) % _PER_LOGARITHM:
            score = jnp.where(weight > 0, weight * (top + jnp.log(total)), 0).sum()
        else:
            factors = jnp.where(weight > 0, total, 1).reshape(_PER_LOGARITHM, -1)
            score = (weight * top).sum() + jnp.log(_over_paths(jnp.multiply, factors)).sum()
        if uniform is not None:
            chosen = (jnp.cumsum(shifted, 0)[:-1] <= uniform * total).sum(0)
            shifted = total * (jnp.arange(len(shifted))[:, None] == chosen)
        return score, form.sums(work, shifted * once(weight / total))

    def tile(
        y: Array, weight: Array, label: Array | None, uniform: Array | None
    ) -> tuple[Array, WeightedMoments]:
        form = forms.exact_form(paths, ~jnp.isnan(y[:, 0]))
        score, sums = visit(form, y, weight, label, uniform)
        return score, form.moments(sums)

    shared: Form[Any] = forms.Quadratic(paths) if rows.quadratic else forms.exact_form(paths)

    @jax.jit
    def block(i: Array) -> tuple[Array, Numbers]:
        shape = rows.weight.shape[1:]
        uniform = None if key is None else jax.random.uniform(jax.random.fold_in(key, i), shape)
        if rows.has_missing:
            return jax.tree.map(lambda part: part.sum(0), jax.vmap(tile)(*rows.at(i), uniform))
        return visit(shared, *rows.at(i), uniform)

    score, sums = lax.fori_loop(
        rows.used[0],
        rows.used[1],
        lambda i, totals: jax.tree.map(jnp.add, totals, block(i)),
        jax.tree.map(jnp.zeros_like, block.eval_shape(rows.used[0])),
    )
    return score, sums if rows.has_missing else shared.moments(sums)


def _as_read(paths: Gaussians, rows: Blocks) -> Gaussians:
    """Return the paths as the rows' form needs them: quadratic features have no factors."""
    return paths.dense() if rows.quadratic and paths.loadings.shape[2] else paths


def expectations(
    paths: Gaussians, rows: Blocks, key: Array | None = None
) -> tuple[Array, WeightedMoments]:
    """Return the log-likelihood and the moments. With a ``key``, each row's path is drawn."""
    read = _as_read(paths, rows)
    score, moments = _pass(read, rows, key)
    return score, moments if read is paths else forms.with_factors(paths, moments)


def log_likelihood(paths: Gaussians, rows: Blocks) -> Float[Array, ""]:
    """Return the weighted total. Its gradient costs no second pass, and is zero in the rows."""
    return _log_likelihood(_as_read(paths, rows), rows)


@jax.custom_jvp
def _log_likelihood(paths: Gaussians, rows: Blocks) -> Array:
    return _pass(paths, rows, None)[0]


@_log_likelihood.defjvp
def _by_fishers_identity(
    primals: tuple[Gaussians, Blocks], tangents: tuple[Gaussians, Blocks]
) -> tuple[Array, Array]:
    paths, rows = primals
    score, moments = _pass(paths, rows, None)
    count = moments.count
    if paths.is_dense:
        whiten = whitener(paths.noise)[0]
        precision = whiten.mT @ whiten
        slopes = precision @ moments.cross
        noise = precision @ (moments.square - count[:, None, None] * paths.noise) @ precision / 2
    else:
        of_noise = moments.minus(forms.slopes_of(paths))
        slopes = of_noise.cross / paths.noise[..., None]
        noise = (of_noise.square / paths.noise - count[:, None]) / paths.noise / 2
    gradient = Gaussians(count, slopes[..., 0], slopes[..., 1:], noise)
    changes = [(g * t).sum() for g, t in zip(gradient, tangents[0], strict=True)]
    return score, sum(changes[1:], changes[0])


class RowPosterior(NamedTuple):
    """What is known of one block's rows. ``work`` is what ``form.score`` made of them."""

    form: ExactForm[Any]
    work: Any
    responsibilities: ByPath
    log_density: Float[Array, " row"]


type RowQuery = Callable[[RowPosterior], Float[Array, "quantity row"]]


def row_posterior(
    form: ExactForm[Any],
    y: Float[Array, "column row"],
    label: Array | None = None,
    n_labels: int = 1,
) -> RowPosterior:
    """Score one block or tile, and normalise over the paths."""
    log_joint, work = form.score(y)
    shifted, total, top = normalise(log_joint, label, n_labels)
    return RowPosterior(form, work, shifted / total, top + jnp.log(total))


def per_row(query: RowQuery, paths: Gaussians, rows: Blocks) -> Float[Array, "cell quantity"]:
    """Answer ``query`` for every position in the blocks, padding included, in order."""
    shared = forms.exact_form(paths)

    def tile(y: Array, label: Array | None) -> Array:
        form = forms.exact_form(paths, ~jnp.isnan(y[:, 0])) if rows.has_missing else shared
        return query(row_posterior(form, y, label, rows.n_labels)).T

    @jax.jit
    def block(i: Array) -> Array:
        y, _, label = rows.at(i)
        return (jax.vmap(tile) if rows.has_missing else tile)(y, label)

    like = block.eval_shape(rows.used[0])
    results = lax.fori_loop(
        rows.used[0],
        rows.used[1],
        lambda i, results: results.at[i].set(block(i)),
        jnp.zeros((len(rows.weight), *like.shape), like.dtype),
    )
    return results.reshape(-1, like.shape[-1])
