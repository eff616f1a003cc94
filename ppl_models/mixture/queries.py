"""What a mixture says about each row, averaged over draws and in the user's row order."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import chunks_over_draws, mean_over_draws
from ppl_models.execution.workers import in_parallel
from ppl_models.mixture import forms, kernel
from ppl_models.mixture.blocks import Prepared, layers_of
from ppl_models.mixture.layers import Layer, generate, levels

if TYPE_CHECKING:
    from ppl_models.mixture.bound import BoundMixture

type Cells = list[Float[Array, "cell quantity"]]

# Rows that are simulated at a time.
_RUN = 2**16


def _per_row(describe: Callable[..., Array], layers: list[Layer], data: Prepared) -> Cells:
    paths = levels(layers)[0].paths
    return [kernel.per_row(describe, paths, rows) for rows in data.groups]


def _log_densities(values: Values, data: Prepared) -> Cells:
    return _per_row(lambda *parts: parts[-1][None], data.layers(values), data)


def _probabilities(values: Values, layer: int, data: Prepared) -> Cells:
    layers = data.layers(values)
    sizes = [len(layer.weights) for layer in layers]
    member = np.indices(sizes)[layer - 1].ravel() == np.arange(sizes[layer - 1])[:, None]

    def describe(form: Any, work: Any, responsibilities: Array, _: Array) -> Array:
        return responsibilities if len(sizes) == 1 else member.astype(float) @ responsibilities

    return _per_row(describe, layers, data)


def _expected_rows(values: Values, data: Prepared) -> Cells:
    def describe(form: Any, work: Any, responsibilities: Array, _: Array) -> Array:
        rows = form.mean[..., None] + form.completed(work)
        return (responsibilities[:, None] * rows).sum(0)

    return _per_row(describe, data.layers(values), data)


def _factors(values: Values, layer: int, data: Prepared) -> Cells:
    """Given a path, each layer's expected factors are linear in those of the layer above."""
    layers = data.layers(values)
    stack = levels(layers)[:layer]
    below = [forms.Factored(level.paths) for level in stack[1:]]

    def describe(form: Any, work: Any, responsibilities: Array, _: Array) -> Array:
        def by_inner(part: Array, count: int) -> Array:
            return part.reshape(-1, count, *part.shape[-2:])

        standard = form.factors(work)
        for level, inner in zip(stack, [*below, None], strict=True):
            offsets = level.inner_root @ by_inner(standard, len(level.inner_root))
            if inner is not None:
                standard = inner.whiten.mT @ inner.project @ offsets
        scores = jnp.reshape(offsets + level.inner_mean[..., None], (-1, *offsets.shape[-2:]))
        return (responsibilities[:, None] * scores).sum(0)

    return _per_row(describe, layers, data)


def _in_order(bound: "BoundMixture", cells: list[np.ndarray]) -> np.ndarray:
    """``[..., cell, quantity]`` of each group as ``[..., row, quantity]``."""
    n_rows = len(bound.training_data)
    if len(cells) == 1 and not bound.prepared.groups[0].has_gaps:
        return cells[0][..., :n_rows, :].copy()
    places, offset = np.empty(n_rows, np.intp), 0
    for placement, part in zip(bound.placements, cells, strict=True):
        places[placement.rows], offset = offset + placement.cells, offset + part.shape[-2]
    return np.concatenate(cells, -2).take(places, -2)


def _mean(query: Callable[..., Cells], bound: "BoundMixture", draws: Values, *static: int) -> Any:
    return _in_order(bound, mean_over_draws(query, draws, bound.prepared, static=static))


def log_densities(bound: "BoundMixture", draws: Values) -> Iterator[Float[np.ndarray, "draw row"]]:
    """Unweighted, for successive runs of the draws. A labelled row's includes its label."""
    return chunks_over_draws(
        _log_densities, draws, bound.prepared, then=lambda cells: _in_order(bound, cells)[..., 0]
    )


def probabilities(
    bound: "BoundMixture", draws: Values, layer: int
) -> Float[np.ndarray, "row component"]:
    return _mean(_probabilities, bound, draws, layer)


def factors(bound: "BoundMixture", draws: Values, layer: int) -> Float[np.ndarray, "row factor"]:
    return _mean(_factors, bound, draws, layer)


def imputed(bound: "BoundMixture", draws: Values) -> Float[np.ndarray, "row column"]:
    table = bound.training_data
    rows, gaps = table.values.T.copy(), np.flatnonzero(table.n_missing)
    if len(gaps):
        expected = _mean(_expected_rows, bound.with_table(table.take(gaps)), draws)
        rows[gaps] = np.where(np.isnan(rows[gaps]), expected + bound.encoding.center, rows[gaps])
    return rows


def simulate(
    values: Values, structure: str, n_rows: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "row column"], list[np.ndarray]]:
    layers = layers_of(values, structure)
    if n_rows <= _RUN:
        return generate(layers, n_rows, rng.random, rng.standard_normal)
    sizes = np.diff([*range(0, n_rows, _RUN), n_rows])
    runs = in_parallel(
        lambda job: generate(layers, job[0], job[1].random, job[1].standard_normal),
        zip(sizes, rng.spawn(len(sizes)), strict=True),
    )
    return jax.tree.map(lambda *parts: np.concatenate(parts), *runs)
