"""The order of the states, and the symmetries of a mixture of hidden Markov models."""

from dataclasses import dataclass

import numpy as np

from ppl_models.core.codec import arguments
from ppl_models.core.parameters import Values
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import STATE_DIMS
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.ordering import SortKeys
from ppl_models.results import channels


def sort_keys(bound: BoundSequences, values: Values) -> SortKeys:
    """What the model's ``order_by`` names, and then every emission's arguments to break ties."""
    model = bound.model
    if not model.channels:
        return np.arange(model.n_states, dtype=float)[None]
    order_by = model.observed_columns[0] if model.order_by is None else model.order_by
    tables = dict(zip(model.channels, bound.rows.tables, strict=True))
    return channels.sort_keys(bound, STATE_DIMS, order_by, tables, model.predictors, values)


@dataclass(frozen=True, eq=False)
class _Clustered(Permutations):
    """Whole clusters change places, and states change places within a cluster."""

    n_clusters: int = 1

    def _match(self, cost: np.ndarray) -> np.ndarray:
        from scipy.optimize import linear_sum_assignment

        size, orders = self.n_labels // self.n_clusters, []
        for matrix in cost.reshape(
            len(cost), self.n_clusters, size, self.n_clusters, size
        ).swapaxes(2, 3):
            inner = np.array(
                [[linear_sum_assignment(block)[1] for block in blocks] for blocks in matrix]
            )
            places, clusters = linear_sum_assignment(
                np.take_along_axis(matrix, inner[..., None], -1).sum((2, 3))
            )
            orders.append((size * clusters[:, None] + inner[places, clusters]).ravel())
        return np.array(orders)


def within_clusters(labels: Permutations, model: MarkovSpecification) -> Permutations:
    """Where nothing else tells states apart, also let the model's clusters be exchanged."""
    if model.n_clusters == 1 or labels.custom or labels.pinned or labels.sets or model.fixed:
        return labels
    return _Clustered(**arguments(labels), n_clusters=model.n_clusters)
