"""Starting values: different ways of sharing a sample of the rows among the states."""

import itertools
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.mapping import one_draw, over_draws
from ppl_models.core.parameters import Values
from ppl_models.core.partitions import k_means
from ppl_models.core.runtime import bucket
from ppl_models.hmm.data import Channel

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

    def _points(self, kind: int) -> Float[np.ndarray, "row feature"]:
        """One of several views of the rows, in each of which different states stand apart."""
        rng = self._rng
        if kind in (0, 1):
            return self._own if kind == 0 else self._local
        if kind == 2:
            return np.hstack([self._local * rng.random(), self._volatility])
        if kind == 3:
            return np.hstack([self._own * rng.random(), 4 * self._progress])
        return self._own @ rng.standard_normal((self._own.shape[1], kind - 3))

    def start(self, index: int) -> Values:
        # The first starts are polished; later ones stay near their random seeds, and so differ.
        clusters = k_means(
            self._points(index % 6), self._n_states, self._rng, iterations=8 if index < 4 else 1
        )
        return self._from_owners(self._rng.permutation(self._n_states)[clusters])

    def _from_owners(self, owner: Int[np.ndarray, " row"]) -> Values:
        bound, rng, n_states = self._bound, self._rng, self._n_states
        values: Values = {}
        for channel, y, profile in zip(
            bound.channels, self._y, bound.encoding.profiles, strict=True
        ):
            present = ~np.isnan(y)
            # Blurring leaves every symbol possible in every state, so that EM can still move it.
            blur = (
                rng.random((present.sum(), n_states))
                * (0.05 if profile.symbols else 0.002)
                / n_states
            )
            values |= channel.named(
                channel.emission.guess(y[present], np.eye(n_states)[owner[present]] + blur, profile)
            )
        stay = rng.uniform(0.3, 0.9)
        transition = stay * np.eye(n_states) + (1 - stay) * rng.dirichlet(
            np.full(n_states, 5.0), n_states
        )
        return self._with_chain(values, np.full(n_states, 1 / n_states), transition)

    def _with_chain(self, values: Values, initial: np.ndarray, transition: np.ndarray) -> Values:
        """Complete ``values`` with these probabilities, as intercepts where there are
        covariates.
        """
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

    def rearranged(self, values: Values, count: int) -> list[Values]:
        """Starts that share the rows out as ``values`` does, but for one change that EM cannot
        make.

        Either two states merge and a third splits, or whole symbols change state.
        """
        bound, rng, n_states = self._bound, self._rng, self._n_states
        size = self._y.shape[1]
        padded = np.pad(
            self._y, [(0, 0), (0, bucket(size, _SAMPLE) - size)], constant_values=np.nan
        )
        owner = over_draws(_likeliest_state, one_draw(values), padded, static=(bound.channels,))[
            0, :size
        ]

        def merge_and_split(kept: int, spare: int, split: int) -> np.ndarray:
            changed = np.where(owner == spare, kept, owner)
            rows = np.flatnonzero(changed == split)
            if len(rows) > 1:
                points = self._points(int(rng.choice([0, 1, 2, 4])))[rows]
                changed[rows[k_means(points, 2, rng, iterations=1) == 1]] = spare
            return changed

        symbolic = (y for y, p in zip(self._y, bound.encoding.profiles, strict=True) if p.symbols)
        moves = [(y, move) for y in symbolic for move in _symbol_moves(y, owner, n_states)]
        owners = []
        for i in rng.permutation(len(moves))[: 3 * count]:
            y, move = moves[i]
            owners.append(np.select([y == symbol for symbol in move], list(move.values()), owner))
        pairs = rng.permutation(list(itertools.permutations(range(n_states), 2)))
        for kept, spare in itertools.islice(itertools.cycle(pairs), count):
            owners.append(
                merge_and_split(kept, spare, (spare + rng.integers(1, n_states)) % n_states)
            )
        return [self._from_owners(changed) for changed in owners]


def _likeliest_state(
    values: Values, channels: tuple[Channel, ...], y: Float[Array, "channel row"]
) -> Int[Array, " row"]:
    densities = (
        c.emission.log_density(c.pick(values), row) for c, row in zip(channels, y, strict=True)
    )
    return jnp.stack(list(densities)).sum(0).argmax(1)


def _symbol_moves(
    y: Float[np.ndarray, " row"], owner: Int[np.ndarray, " row"], n_states: int
) -> list[dict[float, int]]:
    """New states for the commonest symbols: one goes elsewhere, or two change places."""
    common = pd.Series(y).value_counts().index[:8]
    home = {symbol: int(np.bincount(owner[y == symbol]).argmax()) for symbol in common}
    singles = [
        {symbol: state} for symbol in common for state in range(n_states) if state != home[symbol]
    ]
    return singles + [
        {a: home[b], b: home[a]} for a, b in itertools.combinations(common, 2) if home[a] != home[b]
    ]
