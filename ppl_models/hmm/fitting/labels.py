"""The order of the states, and the symmetries of a mixture of hidden Markov models."""

from dataclasses import dataclass

import numpy as np

from ppl_models.core.codec import arguments
from ppl_models.core.parameters import Values
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import STATE_DIMS
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.ordering import SortKeys, by_entries, by_mean_or_spread, parameter_of
from ppl_models.observations.ordering import mean_and_spread, typical_design


def sort_keys(bound: BoundSequences, values: Values) -> SortKeys:
    """What the model's ``order_by`` names, and then every emission's arguments to break ties."""
    model, parameters = bound.model, bound.parameters
    packed = {name: p.pack(values[name]) for name, p in parameters.items()}
    ties = [key for c in model.channels for key in c.family.sort_keys(c.pick(packed))]
    order_by = model.observed_columns[0] if model.order_by is None else model.order_by
    for channel, table in zip(model.channels, bound.rows.tables, strict=True):
        if order_by in channel.columns:
            column = channel.columns.index(order_by)
            mean, sd = mean_and_spread(channel, column, values, parameters, typical_design(table))
            return np.array([by_mean_or_spread(mean, sd), *ties])
        if order_by == next(iter(channel.names.values())):
            return np.array([*channel.family.sort_keys(channel.pick(packed)), *ties])
    name = parameter_of(order_by)
    value = values[name]
    for predictor in model.predictors:
        if order_by == predictor.coef:
            # The intercept then stands for typical covariates, and not for zeros.
            value = predictor.standardised(values, parameters)
    return np.array([*by_entries(order_by, bound.layout, STATE_DIMS, value), *ties])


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
