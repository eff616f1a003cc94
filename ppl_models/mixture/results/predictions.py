"""What users ask of a fitted mixture."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import require_room
from ppl_models.core.names import unused
from ppl_models.core.parameters import Layout, Values
from ppl_models.execution.mapping import count_draws, each_draw, take_draws
from ppl_models.execution.workers import in_parallel
from ppl_models.inference.engines import random_state
from ppl_models.mixture.bound import BoundMixture
from ppl_models.mixture.deep.layers import layers_of, paths_of
from ppl_models.mixture.results import queries
from ppl_models.mixture.results.components import ComponentPredictions, rows_to_simulate
from ppl_models.results import lazy
from ppl_models.tables import containers

if TYPE_CHECKING:
    import xarray as xr

_MOST_PATH_ENTRIES = 200_000_000


def _nothing_imputed(
    fit: "MixturePredictions", given: pd.DataFrame | None, _: object
) -> pd.DataFrame:
    names = list(fit.bound.encoding.columns)
    return (pd.DataFrame(columns=names) if given is None else given).astype(
        dict.fromkeys(names, float)
    )


class MixturePredictions(ComponentPredictions[BoundMixture]):
    """The queries of `MixtureFit`, on which its plots are built."""

    def _split_for_threads(self, data: Any) -> list[Any]:
        frame, most = self.bound.encoding.named(data), self.bound.part_rows
        if len(frame) <= most:
            return [frame]
        edges = np.linspace(0, len(frame), -(-len(frame) // most) + 1).astype(int)
        return [frame.iloc[a:b] for a, b in itertools.pairwise(edges)]

    def _probabilities(self, data: Any, draws: Values, layer: int) -> tuple[np.ndarray, pd.Index]:
        bound = self._on(data)
        return queries.probabilities(bound, draws, layer), bound.training_data.index

    def _log_densities(self, data: Any, draws: Values) -> tuple[Iterator[np.ndarray], pd.Index]:
        bound = self._on(data)
        return queries.log_densities(bound, draws), bound.training_data.index

    def _like(self, data: Any, rows: np.ndarray, index: pd.Index) -> Any:
        """``rows`` in the form of ``data``, whose other columns stay as they are."""
        encoding = self.bound.encoding
        if data is None:
            return encoding.like(rows, index, encoding.container)
        frame, container = containers.read(data)
        if container in ("matrix", "vector"):
            return encoding.like(rows, index, container)
        by_name = container == "frame" and set(encoding.columns) <= set(frame.columns)
        frame = frame.copy(deep=False)
        for name, column in zip(encoding.columns if by_name else frame, rows.T, strict=True):
            frame[name] = column
        return (
            frame
            if container == "frame"
            else frame.iloc[:, 0].rename(containers.to_pandas(data).name)
        )

    @lazy.per_row(_nothing_imputed, every_column=True)
    def impute(self, data: Any = None, *, draws: int | None = None) -> Any:
        """The data with each missing cell replaced by its mean given the rest of its row.

        Examples
        --------
        >>> import numpy as np, ppl_models as ppl
        >>> model = ppl.GaussianMixture(1)
        >>> known = model.with_params(loc=[[0, 0]], covariance=[[[1, 0.5], [0.5, 1]]])
        >>> known.impute([[2.0, np.nan]])
        array([[2., 1.]])
        """
        data = containers.to_pandas(data)
        sample, parts = (
            self._sample(draws),
            [None] if data is None else self._split_for_threads(data),
        )
        rows = in_parallel(lambda part: queries.imputed(self._on(part), sample), parts)
        return self._like(data, np.concatenate(rows), self._index(data))

    def _index(self, data: Any) -> pd.Index:
        bound = self.bound
        return (bound.training_data if data is None else bound.encoding.named(data)).index

    def simulate(self, data: Any = None, *, seed: int | None = 0, components: bool = False) -> Any:
        """New rows; on a posterior, all from one random draw of the parameters.

        Parameters
        ----------
        data : int or data, optional
            How many rows, or data whose form to copy. By default, the training data.
        components : bool
            Return a frame with each layer's ``component_<layer>`` beside the rows.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.datasets.simulate_clusters().truth.simulate(5, components=True).columns.tolist()
        ['x1', 'x2', 'component_1']
        """
        data = containers.to_pandas(data)
        if n_rows := rows_to_simulate(data, len(self.bound.encoding.columns)):
            data, index = None, pd.RangeIndex(n_rows)
        else:
            index = self._index(data)
        rng, sample = random_state(seed), self._sample(None)
        values = take_draws(sample, rng.integers(count_draws(sample)))
        rows, path = queries.simulate(values, self.model.structure, len(index), rng)
        result = self._like(data, rows, index)
        if not components:
            return result
        frame = pd.DataFrame(result)
        for layer, codes in enumerate(path, 1):
            name = unused(f"component_{layer}", frame.columns)
            frame[name] = self._components(layer)[codes].array
        return frame

    @property
    def paths(self) -> "xr.Dataset":
        """The ``weights``, ``loc`` and ``covariance`` of the Gaussian on each path.

        Unlike a deep mixture's parameters, they are all identified. On a posterior they have a
        value per chain and draw. Path ``"2-0"`` takes component 2, and then 0 in the next layer.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.datasets.simulate_deep_clusters().truth.paths["path"].values.tolist()
        ['0-0', '0-1', '1-0', '1-1']
        """
        from ppl_models.results import groups

        sample, columns = self._sample(None), self.bound.encoding.columns
        entries = count_draws(sample) * self.bound.n_paths * len(columns) ** 2
        remedy = "Work with params, or take fewer draws."
        require_room("The size of the paths' covariances", entries, _MOST_PATH_ENTRIES, remedy)
        each = [paths_of(layers_of(values, self.model.structure)) for values in each_draw(sample)]
        parts = zip(*((np.exp(p.log_weight), p.mean, p.covariance) for p in each), strict=True)
        lead = () if self.draws is None else next(iter(self.draws.values())).shape[:2]
        axes = ("path", "column", "other_column")
        dims = {"weights": axes[:1], "loc": axes[:2], "covariance": axes}
        values = {
            name: np.reshape(part, lead + part[0].shape)
            for name, part in zip(dims, parts, strict=True)
        }
        layers = [self._components(i + 1) for i in range(len(self.model.sizes))]
        names = tuple("-".join(map(str, path)) for path in pd.MultiIndex.from_product(layers))
        layout = Layout(dims, dict(zip(axes, (names, columns, columns), strict=True)))
        return groups.dataset(values, layout, groups.SAMPLE_DIMS[: len(lead)])
