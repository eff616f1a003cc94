"""What `inference.misfits` needs in order to give a state to the rows that a mode fits worst."""

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.hmm.continuous.rates import Rates, generator_of
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.fitting.sample import RowSample, cell_log_densities
from ppl_models.inference.misfits import Rows


class StateMisfits(RowSample):
    """A `MisfitSource`, whose rows are the sorted positions."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self._bound.parameters

    def row_log_densities(self, values: Values) -> Float[np.ndarray, " row"]:
        """Return each row's highest log density under a state, weighted by that state's share."""
        counts = np.bincount(self.label_scores(values).argmax(1), minlength=self._n_states) + 0.5
        log_shares = np.log(counts / counts.sum())[:, None]

        def of(part: BoundSequences, _: int) -> np.ndarray:
            cells = over_draws(cell_log_densities, one_draw(values), part.prepared)[0]
            return part.grid.to_rows((cells + log_shares).max(1))

        bound = self._bound
        is_counted = bound.observed & (bound.rows.weights is None or bound.rows.weights > 0)
        return np.where(is_counted, np.concatenate(bound.by_part(of)), np.nan)

    def points_of(self, rows: Rows) -> Float[np.ndarray, "chosen feature"]:
        return self._features(rows)

    def fitted_to(self, rows: Rows, label: int) -> Values:
        bound, values = self._bound, dict[str, np.ndarray]()
        weights, designs = np.ones((len(rows), self._n_states)), bound.encoding.designs
        for channel, profile, y, table in self._channels(rows):
            values |= channel.start(
                y, table, weights, profile, bound.parameters, designs, self._rng
            )
        return values

    def made_rare(self, values: Values, label: int, share: float) -> Values:
        """Return transitions under which the other states seldom move to ``label``."""
        moves, states = self._bound.parameterisation.chain.moves, np.arange(self._n_states)
        odds = np.where((states == label) & (states[:, None] != label), share, 1)
        if moves.predictor:
            rare, even = (moves.start(x, self._bound.encoding.designs) for x in (odds, odds**0))
            return {name: values[name] + rare[name] - even[name] for name in rare}
        matrix = values[moves.name] * odds
        if isinstance(moves, Rates):
            return {moves.name: generator_of(matrix)}
        return {moves.name: matrix / matrix.sum(1, keepdims=True)}
