"""Labels that each hold components of their own, which can change places within a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.parameters import Layout, Values
from ppl_models.core.parameters.priors import Prior
from ppl_models.core.parameters.shared import Shared
from ppl_models.core.parameters.smoothness import unpenalised
from ppl_models.execution.mapping import one_draw
from ppl_models.inference.alignment import Permutations
from ppl_models.regression.shared import SharedTerms


def _fields(labels: Permutations) -> dict[str, Any]:
    return {field.name: vars(labels)[field.name] for field in fields(Permutations)}


@dataclass(frozen=True, eq=False, kw_only=True)
class _WithinLabel(Permutations):
    """The components of one ``label``. The labels run along ``label_axes`` of the parameters."""

    label: int
    label_axes: Mapping[str, tuple[int, ...]]

    def _own(self, name: str) -> tuple[slice, ...]:
        """Return the index that picks this label from a parameter's draws."""
        return *[slice(None)] * (1 + self.label_axes[name][0]), slice(self.label, self.label + 1)

    def permute(self, draws: Values, orders: Int[np.ndarray, "draw component"]) -> Values:
        permuted = super().permute(draws, orders)
        for name in self.axes.keys() & draws.keys():
            whole = np.broadcast_to(draws[name], permuted[name].shape).copy()
            whole[self._own(name)] = permuted[name][self._own(name)]
            permuted[name] = whole
        return permuted

    def _pack(self, values: Values) -> Values:
        return {name: packed[self._own(name)] for name, packed in super()._pack(values).items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Nested(Permutations):
    """The ``outer`` labels are arranged first, and then each set of ``inner`` components."""

    outer: Permutations
    inner: tuple[Permutations, ...]

    def _match(self, cost: np.ndarray) -> np.ndarray:
        return self.outer._match(cost)

    def _pack(self, values: Values) -> Values:
        """Pack the values and sort them along the components, whose order must play no part."""
        axes = {name: own[0] for each in self.inner for name, own in each.axes.items()}
        return {
            name: np.sort(packed, axes[name] + 1) if name in axes else packed
            for name, packed in super()._pack(values).items()
        }

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        draws, orders = super().align(draws, pivot)
        for each in self.inner:
            draws = each.align(draws, pivot)[0]
        return draws, orders

    def canonical(self, values: Values) -> Values:
        values = super().canonical(values)
        for each in self.inner:
            values = each.canonical(values)
        return values

    def distances(self, points: Sequence[Values], pivot: Values) -> Float[np.ndarray, " point"]:
        aligned = (self.align(one_draw(point), pivot)[0] for point in points)
        return super().distances(
            [jax.tree.map(lambda value: value[0], each) for each in aligned], pivot
        )


def _by_features(labels: Permutations, values: Values) -> Float[np.ndarray, "key component"]:
    return labels.features(one_draw(values))[0].T


def with_components(
    labels: Permutations, dims: Sequence[str], layout: Layout, priors: str | Mapping[str, Prior]
) -> Permutations:
    """Extend ``labels`` by the symmetries of the components along each of ``dims``.

    If the labels share a parameter of the components, those are permuted in all labels at once.
    """
    inner: list[Permutations] = []
    for dim in dims:
        every = Permutations.along([dim], layout, labels.parameters, priors, labels.sort_keys)
        is_tied = any(
            name not in labels.axes
            or isinstance(unpenalised(every.parameters[name]), Shared | SharedTerms)
            for name in every.axes
        )
        apart = (
            _WithinLabel(**_fields(every), label=label, label_axes=labels.axes)
            for label in range(labels.n_labels)
        )
        for each in [every] if is_tied else apart:
            inner.append(replace(each, sort_keys=partial(_by_features, each)))
    return _Nested(**_fields(labels), outer=labels, inner=tuple(inner)) if inner else labels
