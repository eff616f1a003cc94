"""What a fitted topic model says of its topics' shares, and of how covariates move them."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import (
    DataError,
)
from ppl_models.core.parameters import Values
from ppl_models.topics.results import shares
from ppl_models.topics.results.base import TopicFitBase

if TYPE_CHECKING:
    import xarray as xr

_SHARE_DRAWS = 1000


class PrevalenceQueries(TopicFitBase):
    """The methods of `TopicFit` that give expected shares."""

    def _share_table(
        self, quantity: Callable[[Values], np.ndarray], prob: float | None
    ) -> dict[str, np.ndarray]:
        """A function of the expected shares: its ``estimate``, and with ``prob`` its interval."""
        if prob is None:
            return {"estimate": quantity(self._sample(_SHARE_DRAWS)).mean(0)}
        return self._with_interval(quantity, prob, _SHARE_DRAWS)

    def prevalence(
        self, newdata: Any = None, prob: float | None = None
    ) -> "xr.DataArray | xr.Dataset":
        """The expected topic shares ``(row, topic)`` of a document with each row's covariates.

        Parameters
        ----------
        newdata : frame or dict, optional
            By default, the training documents' covariates.
        prob : float, optional
            The probability of an equal-tailed interval. The result is then a Dataset of
            ``estimate``, ``lower`` and ``upper``. Known parameters have only the first.

        Examples
        --------
        >>> import numpy as np, ppl_models as ppl
        >>> model, coef = ppl.LDA(2, prevalence="x"), [[0, np.log(3)], [0, 0]]
        >>> known = model.with_params(topics=[[1, 0], [0, 1]], prevalence_coef=coef)
        >>> known.prevalence({"x": [0, 1]}).round(2).values.tolist()
        [[0.5, 0.5], [0.75, 0.25]]
        """
        import xarray as xr

        bound = self.bound
        if newdata is None:
            newdata = shares.training_covariates(bound) if bound.prevalence else {}
        rows = shares.rows_of(bound, newdata)
        terms = shares.terms_at(bound, rows)
        blocks = np.array_split(terms, -(-len(terms) * self.model.n_topics // 10_000) or 1)
        tables = [
            self._share_table(functools.partial(shares.expected_shares, bound, terms=own), prob)
            for own in blocks
            if len(own)
        ]
        dims = "row", "topic"
        result = xr.Dataset(
            {name: (dims, np.vstack([own[name] for own in tables])) for name in tables[0]},
            {"row": rows.index.to_flat_index().rename("row"), "topic": self._topics},
        )
        return result["estimate"].rename("prevalence") if prob is None else result

    def prevalence_effects(
        self, covariate: str | None = None, values: Any = None, *, prob: float = 0.89
    ) -> pd.DataFrame:
        """How much each topic's expected share changes with a covariate, with intervals.

        The change is averaged over the training documents, which keep their other covariates.

        Parameters
        ----------
        covariate : str, optional
            By default, each in turn.
        values : list, optional
            A baseline, then the values to compare with it. By default these are a factor's levels,
            or the lower and upper quartiles of a number.

        Returns
        -------
        DataFrame
            A row for each ``covariate``, ``value`` and ``topic``, with the ``baseline``, and the
            difference's ``estimate``, ``lower`` and ``upper``.
        """
        if covariate is None:
            if values is not None:
                raise DataError("values belong to one covariate. Name it first.")
            if not (names := shares.covariate_names(self.bound)):
                raise shares.no_formula()
            tables = [self.prevalence_effects(name, prob=prob) for name in names]
            if len({table["value"].dtype for table in tables}) > 1:
                # Joining would turn one covariate's booleans or integers into another's floats.
                tables = [table.astype({"value": object, "baseline": object}) for table in tables]
            return pd.concat(tables)
        usual = shares.contrasts(self.bound, covariate)
        values = usual if values is None else list(values) if np.ndim(values) else [values]
        if len(values) < 2:
            raise DataError(f"An effect of {covariate!r} needs a baseline and another value.")

        def differences(draws: Values) -> np.ndarray:
            found = shares.averaged_shares(self.bound, draws, covariate, values)
            return (found[:, 1:] - found[:, :1]).reshape(len(found), -1)

        rows = [(covariate, value, values[0], k) for value in values[1:] for k in self._topics]
        table = pd.DataFrame(rows, columns=["covariate", "value", "baseline", "topic"])
        return table.assign(**self._share_table(differences, prob))
