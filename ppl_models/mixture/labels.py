"""The permutations of one layer's components that leave the posterior as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Layout, Values
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.ordering import (
    OrderBy,
    SortKeys,
    by_entries,
    by_mean_or_spread,
    parameter_of,
)
from ppl_models.mixture.data import MixtureEncoding
from ppl_models.mixture.deep.layers import layers_of

# The axis of the first layer's components, in a plain mixture and in a deep one.
CLUSTER_DIMS = ("component", "component_1")


@dataclass(frozen=True, eq=False)
class Components(Permutations):
    """One layer's components, which ``describe`` may tell apart better than their entries do."""

    describe: Callable[[Values], Float[np.ndarray, "draw label feature"]] | None = None

    def features(self, draws: Values) -> Float[np.ndarray, "draw label feature"]:
        return super().features(draws) if self.describe is None else self.describe(draws)


def plain_moments(
    encoding: MixtureEncoding, structure: str, values: Values
) -> Float[np.ndarray, "2 label column"]:
    """Return a plain mixture's means and sds, in sds of the columns about their means."""
    noise = layers_of(values, structure)[0].noise
    variances = np.diagonal(noise, 0, 1, 2) if noise.ndim == 3 else noise
    return np.array([values["loc"] - encoding.center, np.sqrt(variances)]) / encoding.sd


def sort_keys(
    order_by: OrderBy,
    encoding: MixtureEncoding,
    layout: Layout,
    moments: Callable[[Values], Float[np.ndarray, "2 label column"]],
    values: Values,
) -> SortKeys:
    """Return what ``order_by`` names, and then means and variances to break ties.

    The default and the ties take the columns in order of name, so that no number depends on a
    frame's arrangement.
    """
    means, sds = moments(values)
    ties = np.hstack([means[:, encoding.order], 2 * np.log(sds[:, encoding.order])]).T
    if order_by in ("loc", "loc_1") and order_by in layout.dims:
        return ties
    if order_by is None or (order_by in encoding.columns and order_by not in layout.dims):
        column = encoding.order[0] if order_by is None else encoding.columns.index(order_by)
        return np.vstack([by_mean_or_spread(means[:, column], sds[:, column]), ties])
    value = values[parameter_of(order_by)]
    return np.vstack([by_entries(order_by, layout, CLUSTER_DIMS, value), ties])
