"""Starting values: different ways of sharing a sample of the rows among the states."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.core.partitions import k_means

if TYPE_CHECKING:
    from ppl_models.hmm.bound import BoundHMM

_SAMPLE = 1500
_WINDOW = 8


class Starter:
    """Holds a sample of rows, each with the average of the rows around it."""

    def __init__(self, bound: "BoundHMM", rng: np.random.Generator) -> None:
        self._bound, self._rng, self._n_states = bound, rng, bound.model.n_states
        y, sequences = bound.rows.y, bound.sequences
        size = max(_SAMPLE, 30 * self._n_states)
        chosen = (
            np.arange(y.shape[1])
            if y.shape[1] <= size
            else rng.choice(y.shape[1], size, replace=False)
        )
        owner = np.searchsorted(sequences.starts, chosen, "right") - 1
        first, length = sequences.starts[owner], sequences.lengths[owner]
        around = np.clip(
            chosen + np.arange(-_WINDOW // 2, _WINDOW // 2 + 1)[:, None], first, first + length - 1
        )
        features = np.hstack(
            [
                c.emission.features(row[around.ravel()], p)
                for c, row, p in zip(bound.channels, y, bound.encoding.profiles, strict=True)
            ]
        )
        features = features.reshape(*around.shape, -1)
        self._y, self._own, self._local = y[:, chosen], features[_WINDOW // 2], features.mean(0)
        self._volatility = np.log(features.std(0).mean(-1, keepdims=True) + 1e-3)
        self._progress = ((chosen - first + 0.5) / length)[:, None]

    def _clusters(self, index: int) -> np.ndarray:
        rng, kind = self._rng, index % 6
        if kind in (0, 1):
            points = self._own if kind == 0 else self._local
        elif kind == 2:
            points = np.hstack([self._local * rng.random(), self._volatility])
        elif kind == 3:
            points = np.hstack([self._own * rng.random(), 4 * self._progress])
        else:
            points = self._own * rng.lognormal(
                0, 0.7, self._own.shape[1]
            ) + 0.1 * rng.standard_normal(self._own.shape)
            points = points @ rng.standard_normal((points.shape[1], kind - 3))
        # The first starts are polished; later ones stay near their random seeds, and so differ.
        return rng.permutation(self._n_states)[
            k_means(points, self._n_states, rng, iterations=8 if index < 4 else 1)
        ]

    def _from_weights(self, weights: Float[np.ndarray, "row state"]) -> Values:
        bound, values = self._bound, {}
        for channel, y, profile in zip(
            bound.channels, self._y, bound.encoding.profiles, strict=True
        ):
            present = ~np.isnan(y)
            values |= channel.named(channel.emission.guess(y[present], weights[present], profile))
        return values

    def start(self, index: int) -> Values:
        rng, n_states = self._rng, self._n_states
        owned = np.eye(n_states)[self._clusters(index)]
        blur = 0.1 if self._bound.channels[0].emission.is_discrete else 0.002
        values = self._from_weights(owned + blur * rng.random(owned.shape) / n_states)
        stay = rng.uniform(0.3, 0.9)
        transition = stay * np.eye(n_states) + (1 - stay) * rng.dirichlet(
            np.full(n_states, 5.0), n_states
        )
        return self.with_chain(values, np.full(n_states, 1 / n_states), transition)

    def with_chain(self, values: Values, initial: np.ndarray, transition: np.ndarray) -> Values:
        """Complete ``values`` with these probabilities, as intercepts where there are covariates."""
        parameters = self._bound.parameters
        for name, probabilities in (("initial", initial), ("transition", transition)):
            if name in parameters:
                values[name] = probabilities
            else:
                coefficients = np.zeros(parameters[f"{name}_coef"].shape)
                if self._bound.layout.coords[f"{name}_term"][0] == "Intercept":
                    coefficients[..., 0, :] = np.log(probabilities)
                values[f"{name}_coef"] = coefficients
        return {name: p.nearest(values[name]) for name, p in parameters.items()}

    def reseeded(self, values: Values, spare: int, split: int) -> Values:
        """``values`` with state ``spare`` given up, to take over part of state ``split``'s rows."""
        bound, rng, n_states = self._bound, self._rng, self._n_states
        order = np.where(np.arange(n_states) == spare, split, np.arange(n_states))
        twins, fresh = bound.labels.reorder(values, order), self.start(rng.integers(4, 100))
        result = dict(fresh)
        for channel in bound.channels:
            for name in map(channel.name, channel.emission.arguments):
                p = bound.parameters[name]
                packed, other = p.pack(twins[name]), p.pack(fresh[name])
                for state in (spare, split):
                    packed[state] += 0.35 * (other[state] - packed[state])
                result[name] = p.unpack(packed)
        return result
