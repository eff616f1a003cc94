"""One fit per key, as ``fit(data, by=...)`` returns them."""

import functools
import os
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, listed, warn
from ppl_models.execution.parts import is_dask, without_rows
from ppl_models.results import lazy, storage
from ppl_models.results.display import table_html
from ppl_models.results.fit import Fit
from ppl_models.results.keyed_storage import Deferred, KeyedResults
from ppl_models.tables.keys import key_names, key_text

if TYPE_CHECKING:
    import xarray as xr


def _applied(
    fits: "Fits", method: str, options: dict[str, Any], empty: pd.DataFrame, frame: pd.DataFrame
) -> Any:
    answer = fits.apply(method, frame, **options)
    return answer if answer.ndim == 1 else answer.reindex(columns=empty.columns)


type KeyResult = Fit[Any] | Deferred | DataError


def made(result: Fit[Any] | Deferred) -> Fit[Any]:
    """Return the fit, making it now if it was deferred."""
    return result.make() if isinstance(result, Deferred) else result


class Fits(Mapping[Hashable, Any]):
    """A mapping from key to fit. ``failures`` gives the reason for each key that has no fit."""

    def __init__(self, by: Any, results: Mapping[Hashable, KeyResult]) -> None:
        self.by, self._keys = by, list(results)
        self.failures = {
            key: str(result) for key, result in results.items() if isinstance(result, DataError)
        }
        self._fits = {
            key: result for key, result in results.items() if not isinstance(result, DataError)
        }

    def announce(self) -> None:
        """Warn of the keys that have no fit, or one that should not be trusted."""
        if self.failures:
            key, reason = next(iter(self.failures.items()))
            message = f"Could not fit {listed(self.failures)}. For {key!r}: {reason}"
            if not self._fits:
                raise DataError(message)
            warn(f"{message} The other keys were fitted; see .failures.")
        if doubtful := [key for key, fit in self._fits.items() if not fit.trustworthy]:
            warn(f"The fits of {listed(doubtful)} should not be trusted. See their diagnose().")

    def __getitem__(self, key: Hashable) -> Any:
        if key in self.failures:
            raise KeyError(f"{key!r} could not be fitted: {self.failures[key]}")
        self._fits[key] = fit = made(self._fits[key])
        return fit

    def __contains__(self, key: object) -> bool:
        return key in self._fits

    def _results(self) -> dict[Hashable, Any]:
        """Every key's fit, or its error."""
        return {
            key: self[key] if key in self else DataError(self.failures[key]) for key in self._keys
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Fits, (self.by, self._results())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every key's fit, with its rows, and the `failures` to one file for `ppl.load`.

        Examples
        --------
        >>> import tempfile, ppl_models as ppl
        >>> rows = {"site": list("aaaabbbb"), "y": [0.1, -0.3, 0.2, 0.4, 4.1, 3.8, 4.4, 4.0]}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ppl.GaussianMixture(1).fit(rows, by="site").save(f"{folder}/fits.nc")
        ...     list(ppl.load(f"{folder}/fits.nc"))
        ['a', 'b']
        """
        storage.save_keyed(KeyedResults(self.by, self._results()), path)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def _index(self, keys: list[Hashable]) -> pd.Index:
        return (
            pd.MultiIndex.from_tuples(keys, names=self.by)
            if isinstance(self.by, list | tuple)
            else pd.Index(keys, name=self.by)
        )

    def summary(self) -> pd.DataFrame:
        """One row per key: the run, the estimated entries, and any ``error``."""
        fields = (
            "n_observations",
            "log_likelihood",
            "aic",
            "bic",
            "n_iter",
            "converged",
            "trustworthy",
        )
        rows = []
        for key in self._keys:
            row: dict[str, Any] = {"error": self.failures.get(key)}
            if fit := self.get(key):
                row = {name: getattr(fit, name) for name in fields} | row
                for name, p in fit.problem.parameters.items():
                    chosen = p.without_copies(p.varies)
                    entries = fit.problem.layout.entries(name, chosen, p.shared_entries)
                    row |= zip(entries, fit.values[name][chosen], strict=True)
            rows.append(row)
        table = pd.DataFrame(rows, self._index(self._keys))
        return table[[*fields, *table.columns.drop([*fields, "error"]), "error"]]

    @property
    def params(self) -> "xr.Dataset":
        """Every fit's `params` along a new dimension ``key``; NaN for a symbol that a key lacks."""
        import xarray as xr

        return xr.concat(
            [fit.params for fit in self.values()],
            pd.Index(list(self), name="key", tupleize_cols=False),
            join="outer",
        )

    def apply(self, method: str, data: Any, /, **options: Any) -> Any:
        """A per-row method, such as ``"decode"``, on each row of ``data`` by its own key's fit.

        A topic model's rows are documents. Their keys are columns of ``covariates=``, or ``by=``.
        """
        if is_dask(data):
            return self._apply_lazily(method, data, options)
        model, by = next(iter(self.values())).model, options.pop("by", self.by)
        inputs = {name: options.pop(name) for name in model.inputs if name in options}
        own = {key_text(key): key for key in self._fits}
        shares = {
            own.get(key_text(key), key): share
            for key, share in model.split(data, by, **inputs)[1].items()
        }
        if unknown := [key for key in shares if key not in self._fits]:
            raise DataError(f"There is no fit for {listed(unknown)}. Leave out those rows.")
        parts = [
            getattr(self[key], method)(share.data, **share.inputs, **options)
            for key, share in shares.items()
        ]
        rows = [share.rows for share in shares.values()]
        if [np.shape(part)[:1] for part in parts] != [each.shape for each in rows]:
            raise DataError(f"{method} has no result per row. Call it on each key's own fit.")
        return pd.concat(parts).iloc[np.argsort(np.concatenate(rows))]

    def _apply_lazily(self, method: str, data: Any, options: dict[str, Any]) -> Any:
        from ppl_models.tables.partitions import Partitions

        first = next(iter(self.values()))
        function = getattr(type(first), method)
        empty_result = lazy.EMPTY_RESULTS.get(function)
        if empty_result is None:
            raise DataError(f"{method} has no lazy result per row. Pass rows that fit in memory.")
        options = lazy.options_of(function, first, data, **options)
        # Keys may have different labels, and so different columns.
        empty = pd.concat([empty_result(fit, without_rows(data), options) for fit in self.values()])
        light = Fits(self.by, {key: fit._portable(options) for key, fit in self.items()})
        query = functools.partial(_applied, light, method, options, empty)
        return Partitions(data, None, key_names(self.by)).per_row(query, empty)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return table_html(self.summary(), max_rows=20, max_cols=20)
