"""The symmetries of a mixture of hidden Markov models."""

from dataclasses import dataclass

import numpy as np

from ppl_models.core.codec import arguments
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.inference.alignment import Permutations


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
    if model.n_clusters == 1 or labels.custom or labels.pinned or model.fixed:
        return labels
    return _Clustered(**arguments(labels), n_clusters=model.n_clusters)
