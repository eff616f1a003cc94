"""What users ask of a fitted hidden Markov model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core import columns
from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.core.formulas import variables
from ppl_models.core.mapping import one_draw
from ppl_models.hmm import queries
from ppl_models.hmm.bound import BoundHMM
from ppl_models.hmm.checks import sequence_log_likelihoods
from ppl_models.hmm.sequences import as_frame, like_input
from ppl_models.inference.engines import random_state
from ppl_models.results.fit import Fit

if TYPE_CHECKING:
    import xarray as xr


@storable("hmm_fit")
class HMMFit(Fit[BoundHMM]):
    """A fitted `HMM`.

    Methods take new data, or by default the training data, and per-row results keep its index and
    row order. On a posterior they average over the draws, or over ``draws`` evenly spaced ones.
    """

    def _states(self, name: str | None = "state") -> pd.Index:
        return pd.Index(self.model.state_labels, name=name, tupleize_cols=False)

    def decode(
        self, data: Any = None, method: str = "viterbi", *, draws: int | None = None
    ) -> pd.Series:
        """The hidden state of each row.

        ``"viterbi"`` gives the most probable whole path; on a posterior, the path whose
        log-probability is highest on average. ``"posterior"`` gives each row's most probable state,
        which makes fewer errors but may contain moves that the model rules out.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.HMM(["low", "high"], "normal").with_params(
        ...     initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]], y_loc=[0, 4], y_scale=[1, 1]
        ... )
        >>> known.decode([0.2, -0.4, 3.8, 4.1]).tolist()
        ['low', 'low', 'high', 'high']
        """
        require_known("decoding method", method, ("viterbi", "posterior"))
        bound, sample = self._on(data), self._sample(draws)
        codes = (
            queries.viterbi(bound, sample)
            if method == "viterbi"
            else queries.probabilities(bound, sample, smoothed=True).argmax(1)
        )
        return pd.Series(self._states().array[codes], bound.training_data.index, name="state")

    def state_probabilities(
        self, data: Any = None, kind: str = "smoothed", *, draws: int | None = None
    ) -> pd.DataFrame:
        """Each row's state probabilities: given its whole sequence, or if ``"filtered"`` its past
        and itself.
        """
        require_known("kind", kind, ("smoothed", "filtered"))
        bound = self._on(data)
        probabilities = queries.probabilities(
            bound, self._sample(draws), smoothed=kind == "smoothed"
        )
        return pd.DataFrame(probabilities, bound.training_data.index, self._states())

    def score_sequences(self, data: Any = None) -> pd.Series:
        """The log-likelihood of each sequence at `params`."""
        bound = self._on(data)
        ids = bound.sequences.ids.rename(self.model.sequence)
        return pd.Series(
            sequence_log_likelihoods(bound, one_draw(self.values))[0], ids, name="log_likelihood"
        )

    def transition_matrix(self, newdata: Any = None, *, draws: int | None = None) -> "xr.DataArray":
        """Transition probabilities ``(row, from_state, to_state)`` at each row's covariates.

        Without covariates, ``newdata`` may be left out to get the one matrix.
        """
        import xarray as xr

        design = self.problem.encoding.transition
        coords = {name: self._states(None) for name in ("from_state", "to_state")}
        needed = () if design is None else variables(design.formula)
        if newdata is None and needed:
            raise DataError(
                f"The transitions depend on {', '.join(needed)}: pass a DataFrame with the values "
                "to use."
            )
        if isinstance(newdata, dict) and not any(map(np.ndim, newdata.values())):
            newdata = [newdata]
        frame = columns.select(
            pd.DataFrame(index=[0]) if newdata is None else pd.DataFrame(newdata), needed
        )
        if design is None:
            matrices = np.tile(self._sample(draws)["transition"].mean(0), (len(frame), 1, 1))
        else:
            matrices = queries.transition_matrices(
                self.problem, self._sample(draws), design.matrix(frame)
            )
        rows = {"row": frame.index.to_flat_index().rename("row")}
        result = xr.DataArray(matrices, rows | coords, ["row", *coords], name="transition")
        return result.isel(row=0, drop=True) if newdata is None else result

    def simulate(
        self,
        data: Any = None,
        *,
        n_sequences: int = 1,
        length: int | None = None,
        seed: int | None = 0,
        states: bool = False,
    ) -> Any:
        """New observations, from `params` or from one random draw of a posterior.

        Parameters
        ----------
        data : optional
            Gives the sequences and covariates, and the shape of the result. Its observed columns
            are replaced, and need not exist. The default is the training data.
        n_sequences, length : int
            Instead of ``data``, for a model without covariates.
        states : bool
            Add the simulated path as the column ``"hidden_state"``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.HMM(2, {"y": "normal"}, sequence="id")
        >>> known = model.with_params(
        ...     initial=[0.5, 0.5], transition=[[0.9, 0.1], [0.1, 0.9]], y_loc=[0, 4], y_scale=[1, 1]
        ... )
        >>> known.simulate(n_sequences=3, length=50).shape
        (150, 2)
        """
        model, rng, observed = self.model, random_state(seed), list(self.model.emissions)
        if (data is not None and length is not None) or (n_sequences != 1 and length is None):
            raise DataError("Pass either data, or length= with n_sequences=.")
        if length is not None:
            data = self._template(n_sequences, length)
        elif data is None:
            data = self.problem.training_data
        frame = as_frame(data, observed).copy()
        frame[observed] = np.nan
        bound, sample = self.problem.on(frame), self._sample(None)
        chosen = rng.integers(len(next(iter(sample.values()))), size=1)
        path, y = queries.simulate(
            bound,
            {name: value[chosen] for name, value in sample.items()},
            rng.integers(2**31, size=1),
        )
        for channel, profile, drawn in zip(
            model.channels, bound.encoding.profiles, bound.sequences.unsort(y[:, 0]).T, strict=True
        ):
            frame[channel.column] = channel.emission.write(drawn, profile)
        if states:
            frame["hidden_state"] = self._states().array[bound.sequences.unsort(path[:, 0])]
        return like_input(frame, data, observed)

    def _template(self, n_sequences: int, length: int) -> pd.DataFrame:
        require_count("n_sequences", n_sequences)
        require_count("length", length)
        model, blank = self.model, np.full((n_sequences, length, len(self.model.channels)), np.nan)
        if model.sequence is None and n_sequences > 1:
            frame = as_frame(blank, list(model.emissions))
        else:
            frame = pd.DataFrame(
                blank.reshape(n_sequences * length, -1), columns=list(model.emissions)
            )
        for name, values in (
            (model.order, np.arange(len(frame)) % length),
            (model.sequence, np.arange(len(frame)) // length),
        ):
            if name is not None:
                frame.insert(0, name, values)
        return frame
