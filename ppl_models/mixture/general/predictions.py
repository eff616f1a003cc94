"""What users ask of a fitted mixture of any emissions."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_known, require_room
from ppl_models.core.names import unused
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, one_draw, take_draws
from ppl_models.inference.engines import random_state
from ppl_models.mixture.general import covariates, queries, reports
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.mixture.general.bound import BoundUnits
from ppl_models.mixture.general.reading import with_names
from ppl_models.mixture.general.rows import UnitRows
from ppl_models.mixture.general.specification import MEMBERSHIP
from ppl_models.mixture.results.components import ComponentPredictions, rows_to_simulate
from ppl_models.results import lazy, subjects
from ppl_models.results.partitioned import Partitioned
from ppl_models.tables import containers

# The number of rows in an average over covariates, and the most draws x entries behind a table.
_AVERAGED_ROWS, _MOST_ENTRIES = 2000, 100_000_000


def _nothing_imputed(fit: "UnitPredictions", given: pd.DataFrame | None, _: object) -> pd.DataFrame:
    given = fit.bound.encoding.no_rows if given is None else given
    nothing = [np.zeros((0, len(channel.columns))) for channel in fit.model.channels]
    return fit._written(given, nothing, whole=False)


class UnitPredictions(ComponentPredictions[BoundUnits]):
    """The queries of `GeneralMixtureFit`, on which its plots are built."""

    def _probabilities(self, data: Any, draws: Values, layer: int) -> tuple[np.ndarray, pd.Index]:
        bound, draws, _ = subjects.adapt(self, data, draws)
        return queries.probabilities(bound, draws), bound.training_data.index

    def _log_densities(self, data: Any, draws: Values) -> tuple[Iterator[np.ndarray], pd.Index]:
        bound, draws, _ = subjects.adapt(self, data, draws)
        return queries.log_densities(bound, draws), bound.training_data.index

    @lazy.summed
    def score(self, data: Any = None) -> float:
        """The log-likelihood of ``data`` at `params`; new subjects' effects are integrated out."""
        return subjects.score(self, data)

    @property
    def _n_units(self) -> float:
        return self.n_observations if self.model.group is None else self._n_groups()

    @lazy.summed
    def _n_groups(self, data: Any = None) -> float:
        return float(self._on(data).rows.unit_weights.sum())

    def _written(
        self, frame: pd.DataFrame, observations: Sequence[np.ndarray], *, whole: bool
    ) -> pd.DataFrame:
        """``frame`` with each channel's ``observations``. ``whole`` counts become integers."""
        frame, profiles = frame.copy(deep=False), self.bound.encoding.profiles
        for channel, profile, y in zip(self.model.channels, profiles, observations, strict=True):
            family = channel.family
            for name, column in zip(channel.columns, y.T, strict=True):
                is_plain = family.is_discrete and not family.is_symbolic and not whole
                written = column if is_plain else family.write(column, profile)
                kind = frame[name].dtype if name in frame.columns else None
                if isinstance(kind, pd.CategoricalDtype) and {*profile.symbols} == {
                    *kind.categories
                }:
                    written = pd.Categorical(written, dtype=kind)
                frame[name] = written
        return frame

    def _like(self, data: Any, observations: Sequence[np.ndarray], *, whole: bool) -> Any:
        """The ``observations`` in the form of ``data``, whose other columns stay as they are."""
        if data is None:
            frame, container = self.bound.training_data.frame, self.bound.encoding.container
        else:
            frame, container = with_names(data, self.model.columns), _container_of(data)
        written = containers.write(self._written(frame, observations, whole=whole), container)
        return (
            written.rename(data.name)
            if isinstance(data, pd.Series) and written.ndim == 1
            else written
        )

    @lazy.per_row(_nothing_imputed, every_column=True)
    def impute(self, data: Any = None, *, draws: int | None = None) -> Any:
        """The data with each missing cell at its mean, or likeliest symbol, given its unit.

        A regression's response that is missing in new rows is so predicted from their covariates.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.Mixture(2, {"y": ppl.Emission("normal", loc="x")})
        >>> known = model.with_params(weights=[0.5, 0.5], y_loc_coef=[[0, 1], [0, 3]], y_scale=1)
        >>> known.impute({"x": [1.0, 2.0], "y": [None, 5.0]})["y"].tolist()
        [2.0, 5.0]
        """
        data = containers.to_pandas(data)
        bound, sample, _ = subjects.adapt(self, data, self._sample(draws))
        return self._like(data, queries.imputed(bound, sample), whole=False)

    def simulate(self, data: Any = None, *, seed: int | None = 0, components: bool = False) -> Any:
        """New rows; on a posterior, all from one random draw of the parameters.

        Parameters
        ----------
        data : int or data, optional
            How many rows, or a frame with the covariates and groups to use. By default, the
            training data. Its observed columns, if it has them, are replaced.
        components : bool
            Return a frame with each row's ``component_1`` beside the observations.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.Mixture(2, "poisson").with_params(weights=[0.5, 0.5], y_rate=[1, 20])
        >>> known.simulate(5, components=True).columns.tolist()
        ['y', 'component_1']
        """
        data = containers.to_pandas(data)
        if n_rows := rows_to_simulate(data, len(self.model.observed_columns)):
            data = covariates.blank(self.model, n_rows)
        self._refuse_observed_covariates()
        rng, sample, bound = random_state(seed), self._sample(None), self.bound
        values = take_draws(sample, rng.integers(count_draws(sample), size=1))
        if data is not None:
            frame = covariates.unobserved(self.model, data)
            bound, values = subjects.with_new_subjects(bound, frame, values, rng.standard_normal)
        (codes,), (y,) = queries.simulate(bound, values, rng.integers(2**31, size=1))
        result = self._like(data, [y[:, c.span] for c in self.model.channels], whole=True)
        if not components:
            return result
        frame = pd.DataFrame(result)
        frame[unused("component_1", frame.columns)] = self._components(1)[codes].array
        return frame

    def _refuse_observed_covariates(self) -> None:
        model = self.model
        for prefix, formula in model.formulas.items():
            for name in set(formula.columns) & set(model.observed_columns):
                raise DataError(
                    f"The formula of {prefix!r} reads the observed column {name!r}, so the two "
                    "cannot be simulated together. Give the formula a copy of that column."
                )

    def _training(self, most: int) -> ArrangedUnits:
        """The model with its training rows, or with about ``most`` that are spread through them."""
        problem = self.problem
        bound = (problem.sample if isinstance(problem, Partitioned) else problem) or self.bound
        return bound.subsample(most) if len(bound.training_data) > most else bound

    def _averaged_rows(self, data: Any) -> UnitRows:
        """The rows over which the emissions are averaged."""
        bound = self.bound
        if data is not None:
            return covariates.emission_rows(bound, self._in_memory(data))
        if not (covariates.read_by(bound, self.model.emission_formulas) or self.model.subject):
            return covariates.emission_rows(bound, pd.DataFrame(index=[0]))
        return self._training(_AVERAGED_ROWS).rows

    def _table(
        self, quantity: Callable[[Values], np.ndarray], prob: float, index: pd.Index
    ) -> pd.DataFrame:
        """Tabulate a quantity's estimate and interval, with a row for each entry of ``index``."""
        count = min(4000, _MOST_ENTRIES // len(index))
        require_room("The number of entries", len(index), _MOST_ENTRIES // 200, "Pass fewer rows.")
        found = self._with_interval(quantity, prob, count)
        return pd.DataFrame({name: np.ravel(part) for name, part in found.items()}, index)

    def profiles(self, data: Any = None, *, prob: float = 0.89) -> pd.DataFrame:
        """What each component is like: its probability of each answer, or its mean of a column.

        Parameters
        ----------
        data : optional
            Where an emission has covariates, the rows over which it is averaged. By default they
            are the training rows, or 2,000 that are spread evenly through them.
        prob : float
            The probability of the equal-tailed intervals.

        Returns
        -------
        DataFrame
            ``estimate``, ``lower`` and ``upper`` by ``column``, ``level`` and ``component``. The
            level is a symbol, ``"mean"``, or for a count out of a total its ``"share"``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.Mixture(2, "poisson").with_params(weights=[0.5, 0.5], y_rate=[1, 20])
        >>> known.profiles()["estimate"].to_dict()
        {('y', 'mean', 0): 1.0, ('y', 'mean', 1): 20.0}
        """
        bound, rows = self.bound, self._averaged_rows(data)
        entries = [
            (*entry, component)
            for entry in reports.profile_entries(bound)
            for component in self._components(1)
        ]
        index = _levels(entries, ["column", "level", "component"])
        return self._table(
            lambda draws: reports.profiles(bound, rows, self.values, draws).mT, prob, index
        )

    def shares(self, *, prob: float = 0.89) -> pd.DataFrame:
        """Each component's share of the units: its weight, or its mean membership probability.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.Mixture(2, "poisson").fit([0, 1, 0, 30]).shares().columns.tolist()
        ['estimate', 'lower', 'upper']
        """
        if self.model.membership is None:
            return self._table(lambda draws: draws["weights"], prob, self._components(1))
        bound = self._training(10 * _AVERAGED_ROWS)
        return self._table(functools.partial(reports.shares, bound), prob, self._components(1))

    def membership(self, newdata: Any, *, prob: float = 0.89) -> pd.DataFrame:
        """The components' probabilities at rows of covariates, before any answer is seen.

        Returns
        -------
        DataFrame
            ``estimate``, ``lower`` and ``upper`` by the row of ``newdata`` and the ``component``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.Mixture(2, "poisson", membership="x")
        >>> known = model.with_params(membership_coef=[[0, 0], [-1, 1]], y_rate=[1, 20])
        >>> known.membership({"x": [0.0, 1.0]})["estimate"].round(2).tolist()
        [0.5, 0.5, 0.12, 0.88]
        """
        index, rows = covariates.membership_rows(self.bound, self._in_memory(newdata))
        labels = index.to_flat_index().rename(index.name or "row")
        components = self._components(1)

        def quantity(draws: Values) -> np.ndarray:
            found = reports.memberships(self.bound, rows, draws)
            return np.broadcast_to(found, (len(found), len(labels), len(components)))

        return self._table(quantity, prob, pd.MultiIndex.from_product([labels, components]))

    def membership_effects(self, reference: Hashable = None, *, prob: float = 0.89) -> pd.DataFrame:
        """The effect of each term on the odds of each component against a ``reference`` one.

        Parameters
        ----------
        reference : optional
            A component; by default the first.

        Returns
        -------
        DataFrame
            By ``component`` and ``term``: the ``estimate`` of the log odds ratio with its ``lower``
            and ``upper`` limits, and its exponential, the ``odds_ratio``. Of a smooth it has only
            the straight part: see `plot_membership`.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.Mixture(2, "poisson", membership="x")
        >>> known = model.with_params(membership_coef=[[0, 0], [-1, 1]], y_rate=[1, 20])
        >>> known.membership_effects()["estimate"].to_dict()
        {(1, 'Intercept'): 0.0, (1, 'x'): 2.0}
        """
        if self.model.membership is None:
            raise DataError("The model has no membership= formula. See shares() for its weights.")
        components, name = self._components(1), self.model.mixing.predictor.coef
        if len(components) == 1:
            raise DataError("With one component there is no membership to explain.")
        reference = components[0] if reference is None else reference
        require_known("component", reference, components.tolist())
        base, others = components.get_loc(reference), components != reference
        design = self.bound.encoding.designs[MEMBERSHIP]
        terms = pd.Index(design.terms, name="term")[~design.is_basis]
        table = self._table(
            lambda draws: (draws[name] - draws[name][..., [base]])[:, ~design.is_basis].mT[
                :, others
            ],
            prob,
            pd.MultiIndex.from_product([components[others], terms]),
        )
        with np.errstate(over="ignore"):
            return table.assign(odds_ratio=np.exp(table["estimate"]))

    def bivariate_residuals(self, data: Any = None) -> pd.DataFrame:
        """How much each pair of columns is associated beyond what the components explain.

        A numeric column with more than ten distinct values is cut at its quartiles.

        Returns
        -------
        DataFrame
            For each pair, largest first: Pearson's ``chi_squared`` for its two-way table at
            `params`, the table's ``df``, and their ratio, the ``residual``. It is usually under 1
            if the model is right; above about 4, the two are not independent within components.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> answers = {"a": list("nnyy") * 5, "b": list("nnyy") * 5, "c": list("nyny") * 5}
        >>> fit = ppl.Mixture(1, dict.fromkeys(answers, "categorical")).fit(answers)
        >>> fit.bivariate_residuals()["residual"].round(1).to_dict()
        {('a', 'b'): 20.0, ('a', 'c'): 0.0, ('b', 'c'): 0.0}
        """
        if len(self.model.channels) == 1:
            raise DataError("Bivariate residuals need two or more emissions.")
        bound, values, _ = subjects.adapt(self, self._in_memory(data), one_draw(self.values))
        return reports.bivariate_residuals(bound, take_draws(values, 0))


def _container_of(data: Any) -> str:
    return "frame" if isinstance(data, Mapping) else containers.read(data)[1]


def _levels(entries: Sequence[tuple[Hashable, ...]], names: list[str]) -> pd.MultiIndex:
    """An index whose levels are in the order in which they come, and so need no sorting."""
    coded = [pd.factorize(pd.Series(level, dtype=object)) for level in zip(*entries, strict=True)]
    codes, levels = zip(*coded, strict=True)
    return pd.MultiIndex([level.infer_objects() for level in levels], codes, names=names)
