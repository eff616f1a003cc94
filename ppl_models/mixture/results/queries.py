"""What a mixture says about each row, averaged over draws and in the user's row order."""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import (
    chunks_over_draws,
    mean_over_draws,
)
from ppl_models.execution.parts import concatenated
from ppl_models.execution.workers import in_parallel
from ppl_models.mixture.arranged import ArrangedMixture
from ppl_models.mixture.deep.layers import Layer, generate, layers_of, levels, paths_of
from ppl_models.mixture.gaussian import forms, kernel
from ppl_models.mixture.gaussian.kernel import RowPosterior, RowQuery
from ppl_models.mixture.prepared import MixtureData

type Cells = list[Float[Array, "cell quantity"]]

# Rows that are simulated at a time.
_PART_ROWS = 2**16


def log_joint_on_host(bound: ArrangedMixture, values: Values) -> Float[np.ndarray, "path row"]:
    """The log density of each path with each row, for complete rows. It compiles nothing."""
    paths = paths_of(layers_of(values, bound.model.structure))
    return forms.exact_form(paths).score(bound.training_data.values)[0]


def _per_row(query: RowQuery, layers: list[Layer], data: MixtureData) -> Cells:
    paths = paths_of(layers)
    return [kernel.per_row(query, paths, rows) for rows in data.groups]


def _log_densities(values: Values, data: MixtureData) -> Cells:
    return _per_row(lambda rows: rows.log_density[None], data.layers(values), data)


def _probabilities(values: Values, layer: int, data: MixtureData) -> Cells:
    layers = data.layers(values)
    sizes = [len(layer.weights) for layer in layers]
    member = np.indices(sizes)[layer - 1].ravel() == np.arange(sizes[layer - 1])[:, None]

    def query(rows: RowPosterior) -> Array:
        return (
            rows.responsibilities
            if len(sizes) == 1
            else member.astype(float) @ rows.responsibilities
        )

    return _per_row(query, layers, data)


def _expected_rows(values: Values, data: MixtureData) -> Cells:
    def query(rows: RowPosterior) -> Array:
        completed = rows.form.mean[..., None] + rows.form.completed(rows.work)
        return (rows.responsibilities[:, None] * completed).sum(0)

    return _per_row(query, data.layers(values), data)


def _factors(values: Values, layer: int, data: MixtureData) -> Cells:
    """Compute factor scores. On one path, a layer's are linear in those of the layer above."""
    layers = data.layers(values)
    stack = levels(layers)[:layer]
    below = [forms.Factored(level.paths) for level in stack[1:]]

    def query(rows: RowPosterior) -> Array:
        def by_inner(part: Array, count: int) -> Array:
            return part.reshape(-1, count, *part.shape[-2:])

        assert isinstance(rows.form, forms.Factored)
        standard = rows.form.factors(rows.work)
        for level, inner in zip(stack, [*below, None], strict=True):
            offsets = level.inner_root @ by_inner(standard, len(level.inner_root))
            if inner is not None:
                standard = inner.whiten.mT @ inner.project @ offsets
        scores = jnp.reshape(offsets + level.inner_mean[..., None], (-1, *offsets.shape[-2:]))
        return (rows.responsibilities[:, None] * scores).sum(0)

    return _per_row(query, layers, data)


def _in_order(bound: ArrangedMixture, cells: list[np.ndarray]) -> np.ndarray:
    """Turn each group's ``[..., cell, quantity]`` into ``[..., row, quantity]``."""
    n_rows = len(bound.training_data)
    if len(cells) == 1 and not bound.prepared.groups[0].has_missing:
        return cells[0][..., :n_rows, :].copy()
    places, offset = np.empty(n_rows, np.intp), 0
    for placement, part in zip(bound.placements, cells, strict=True):
        places[placement.rows], offset = offset + placement.cells, offset + part.shape[-2]
    return np.concatenate(cells, -2).take(places, -2)


def _mean(
    query: Callable[..., Cells], bound: ArrangedMixture, draws: Values, *static: int
) -> np.ndarray:
    return _in_order(bound, mean_over_draws(query, draws, bound.prepared, static=static))


def log_densities(bound: ArrangedMixture, draws: Values) -> Iterator[Float[np.ndarray, "draw row"]]:
    """Yield the rows' unweighted log densities, with any known labels, by chunks of draws."""
    return chunks_over_draws(
        _log_densities, draws, bound.prepared, then=lambda cells: _in_order(bound, cells)[..., 0]
    )


def probabilities(
    bound: ArrangedMixture, draws: Values, layer: int
) -> Float[np.ndarray, "row component"]:
    """Return each row's probability of each of a layer's components."""
    return _mean(_probabilities, bound, draws, layer)


def factors(bound: ArrangedMixture, draws: Values, layer: int) -> Float[np.ndarray, "row factor"]:
    """Return the mean of a layer's factors given each row."""
    return _mean(_factors, bound, draws, layer)


def imputed(bound: ArrangedMixture, draws: Values) -> Float[np.ndarray, "row column"]:
    """Return the rows with each missing cell at its conditional mean."""
    table = bound.training_data
    rows, incomplete = table.values.T.copy(), np.flatnonzero(table.n_missing)
    if len(incomplete):
        expected = _mean(_expected_rows, bound.with_table(table.take(incomplete)), draws)
        rows[incomplete] = np.where(
            np.isnan(rows[incomplete]), expected + bound.encoding.center, rows[incomplete]
        )
    return rows


def simulate(
    values: Values, structure: str, n_rows: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "row column"], list[np.ndarray]]:
    """Draw ``n_rows`` rows. Also returns each layer's component for every row."""
    layers = layers_of(values, structure)
    if n_rows <= _PART_ROWS:
        return generate(layers, n_rows, rng.random, rng.standard_normal)
    sizes = np.diff([*range(0, n_rows, _PART_ROWS), n_rows])
    parts = in_parallel(
        lambda job: generate(layers, job[0], job[1].random, job[1].standard_normal),
        zip(sizes, rng.spawn(len(sizes)), strict=True),
    )
    return concatenated(parts)
