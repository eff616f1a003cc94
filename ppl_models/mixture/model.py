"""The specification of a Gaussian mixture, and what it shares with the deep one."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, require_count, require_known
from ppl_models.core.frozen import Fields
from ppl_models.core.parameters.specification import axis_labels
from ppl_models.inference.ordering import OrderBy, require_order
from ppl_models.mixture import parameters, programs
from ppl_models.mixture.bound import BoundMixture
from ppl_models.mixture.clusterings import CLUSTERINGS
from ppl_models.mixture.data import MixtureEncoding, learn
from ppl_models.mixture.deep.layers import layer_names
from ppl_models.mixture.distribution import require_few_paths
from ppl_models.mixture.fit import MixtureFit
from ppl_models.mixture.labels import CLUSTER_DIMS
from ppl_models.mixture.prepared import MixtureData
from ppl_models.mixture.selection.fits import outcomes_together
from ppl_models.observations.multivariate_normal import structures
from ppl_models.observations.multivariate_normal.structures import CovarianceCode
from ppl_models.results.partitioned import Partitioned
from ppl_models.tables import containers
from ppl_models.workflow import comparison
from ppl_models.workflow.comparison import Selection
from ppl_models.workflow.model import Model

_STOCHASTIC_ITERATIONS = 100
WEAK_WEIGHTS = "Dirichlet, worth one observation"
_LEARNT = "with a scale learnt from the components"
WEAK_LOC = "Normal(column mean, 2.5 column sd)"


class MixtureOfNormals[Result: MixtureFit](Model[Result]):
    """What the two kinds of mixture share. Each is a `MixtureSpecification`."""

    columns: Sequence[Hashable] | None
    loc_name: ClassVar[str]

    label_dims = CLUSTER_DIMS
    inputs = ("weights", "labels")
    program = staticmethod(programs.program)

    @property
    def structure(self) -> str:
        raise NotImplementedError

    @property
    def constraint(self) -> CovarianceCode:
        return CovarianceCode.named("full")

    @property
    def sizes(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def factor_counts(self) -> tuple[int, ...]:
        raise NotImplementedError

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        kept = super()._converted(given)
        if (columns := given.get("columns")) is not None:
            kept["columns"] = names = (columns,) if isinstance(columns, str) else tuple(columns)
            if not names or len(set(names)) < len(names):
                raise DataError(f"columns must name different columns, not [{listed(names)}].")
        return kept

    def _check(self) -> None:
        for size in self.sizes:
            require_count("n_components", size)
        require_few_paths(self.sizes)
        if self.columns is not None:
            require_order(self.order_by, self._cluster_parameters, self.columns)
        self._check_choices(list(self.weak_priors()))

    def bind(
        self,
        data: Any,
        known: Mapping[str, Any] | None = None,
        *,
        weights: Any = None,
        labels: Any = None,
    ) -> BoundMixture:
        names = None if self.columns is None else tuple(self.columns)
        if data is not None:
            encoding, table = learn(data, self, weights, labels)
        else:
            encoding, table = self._encoding_without_data(names, known or {}), None
        self.require_columns(encoding.columns)
        return BoundMixture(self, encoding, table)

    def _encoding_without_data(
        self, names: tuple[Hashable, ...] | None, known: Mapping[str, Any]
    ) -> MixtureEncoding:
        """Take the columns and the components' names from the known locations."""
        loc: Any = {**self.fixed, **known}.get(self.loc_name)
        if np.ndim(loc) != 2:
            raise DataError(f"with_params needs {self.loc_name!r}, of shape (component, column).")
        components, found = [*axis_labels(loc), None, None][:2]
        names = names or found or tuple(range(np.shape(loc)[1]))
        if components is None or len(components) != self.sizes[0] or _numbered(components):
            components = tuple(range(self.sizes[0]))
        container, ones = "matrix" if _numbered(names) else "frame", np.ones(len(names))
        return MixtureEncoding(names, container, components, 0 * ones, ones, ones)

    def require_columns(self, columns: Sequence[Hashable]) -> None:
        """Raise a `DataError` unless these columns suit the model."""
        require_order(self.order_by, self._cluster_parameters, columns)

    @property
    def _cluster_parameters(self) -> Sequence[str]:
        """The parameters that differ between the first layer's components."""
        if self.structure == "deep":
            return layer_names(1)
        return ["weights", "loc", *["covariance"] * (not self.constraint.is_tied)]

    @property
    def _on_dask(self) -> ModuleType:
        from ppl_models.mixture import partitioned

        return partitioned

    def prepare(self, data: Any, *, weights: Any = None, labels: Any = None) -> MixtureData:
        """The one argument of `program` and `enumerated_program`."""
        return self.bind(data, weights=weights, labels=labels).for_programs()

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        if isinstance(problem, Partitioned):
            problem.sample = MixtureOfNormals.configure(self, problem.sample, method, options)
            return problem
        if isinstance(options.get("init"), str):
            require_known("kind of start", options["init"], CLUSTERINGS)
            problem = replace(problem, partition=options.pop("init"))
        if stochastic := options.pop("stochastic", 0):
            stochastic = _STOCHASTIC_ITERATIONS if stochastic is True else stochastic
            require_count("stochastic", stochastic)
            problem = replace(problem, stochastic=stochastic)
        return problem


def _each(given: Any) -> Sequence[Any]:
    """Return one value, or several, as a sequence."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _numbered(labels: tuple[Hashable, ...]) -> bool:
    return set(labels) == set(range(len(labels)))


@storable("gaussian_mixture")
@dataclass(frozen=True, eq=False, repr=False)
class GaussianMixture(MixtureOfNormals[MixtureFit]):
    """A finite mixture of multivariate normals. Missing cells are integrated out exactly.

    Parameters
    ----------
    n_components : int
    covariance : {"full", "tied", "diagonal", "spherical"} or one of mclust's codes
        A matrix per component, one matrix for all, a variance per component and column, or one
        variance per component. ``"diag"`` is also accepted. A code such as ``"VVE"`` says whether
        the components' volumes, shapes and orientations are Equal, Varying or the Identity.
        ``"E"`` and ``"V"`` are for one column.
    columns : list, optional
        The columns to model; by default all.
    order_by : optional
        What puts the components in ascending order: a parameter such as ``"weights"``, one entry of
        it such as ``("covariance", "x")``, or a column. A column orders them by its mean, or by its
        spread where the means do not clearly differ. The default is the column whose name sorts
        first, so that the arrangement of a frame does not matter.
    priors : "weak", "flat" or dict
        A dict maps parameters to NumPyro distributions, and leaves the rest weak.
    fixed : dict
        Maps parameters to values that are fixed, with NaN for the free entries.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> simulated = ppl.datasets.simulate_clusters(600, seed=1)
    >>> fit = ppl.GaussianMixture(3).fit(simulated.data)
    >>> bool((fit.predict() == simulated.states).mean() > 0.95)
    True
    """

    n_components: int
    covariance: str = "full"
    _: KW_ONLY
    columns: Sequence[Hashable] | None = None
    order_by: OrderBy = None
    priors: Any = "weak"
    fixed: Mapping[str, Any] = field(default_factory=dict)

    fit_class = MixtureFit
    loc_name = "loc"
    enumerated_program = staticmethod(programs.enumerated_program)

    def __post_init__(self) -> None:
        CovarianceCode.named(self.covariance)
        self._check()

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.n_components,)

    @property
    def factor_counts(self) -> tuple[int, ...]:
        return (0,)

    @cached_property
    def constraint(self) -> CovarianceCode:
        return CovarianceCode.named(self.covariance)

    @cached_property
    def structure(self) -> str:
        return parameters.form_of(self.constraint)

    def require_columns(self, columns: Sequence[Hashable]) -> None:
        super().require_columns(columns)
        structures.require_columns(self.covariance, len(columns))

    @classmethod
    def select(
        cls,
        data: Any,
        n_components: int | Iterable[int] = range(1, 10),
        covariance: str | Iterable[str] | None = None,
        criterion: str | None = None,
        *,
        columns: Sequence[Hashable] | None = None,
        priors: Any = "weak",
        **options: Any,
    ) -> Selection:
        """Choose the size and the covariance structure, as mclust's ``Mclust`` does.

        It is `ppl.select` over every pair, and the table's index is ``(covariance, n_components)``.

        Parameters
        ----------
        data
        n_components : int or list
        covariance : str or list, optional
            By default all fourteen of mclust's codes, or for one column ``"E"`` and ``"V"``.
        criterion, **options
            As for `ppl.select`.
        columns, priors
            As for each model.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> rows = ppl.datasets.simulate_clusters(600, seed=1).data
        >>> chosen = ppl.GaussianMixture.select(rows, range(1, 5))
        >>> chosen.best.model.n_components, chosen.table["bic"].unstack().shape
        (3, (14, 4))
        """
        sizes = _each(n_components)
        for size in sizes:
            require_count("n_components", size)
        if covariance is None:
            inputs = {name: options[name] for name in cls.inputs if name in options}
            probe = cls(max(sizes, default=1), "diagonal", columns=columns)
            read = data is not None and probe.problem(containers.to_pandas(data), "em", inputs)
            is_single = read and len(read.layout.coords["column"]) == 1
            covariance = structures.ONE_COLUMN_CODES if is_single else structures.CODES
        models: dict[Hashable, Model[Any]] = {
            (code, size): cls(size, code, columns=columns, priors=priors)
            for code, size in itertools.product(_each(covariance), sizes)
        }
        chosen = comparison.select(models, data, criterion, **options)
        names = ["covariance", "n_components"]
        index = pd.MultiIndex.from_tuples(chosen.table.index, names=names)
        return chosen._replace(table=chosen.table.set_axis(index))

    def rebind(self, other: Any) -> BoundMixture | None:
        if not isinstance(other, BoundMixture) or other.model.columns != self.columns:
            return None
        table, encoding = other.training_data, other.encoding
        lacks_correlation = encoding.correlation is None and not self.constraint.is_diagonal
        if table.labels is not None or lacks_correlation:
            return None
        self.require_columns(encoding.columns)
        components = tuple(range(self.n_components))
        return BoundMixture(self, replace(encoding, components=components), table)

    @classmethod
    def fit_together(
        cls, problems: Mapping[Hashable, Any], criterion: str | None, options: Mapping[str, Any]
    ) -> dict[Hashable, Any]:
        fits = {}
        for name, outcome in outcomes_together(problems, criterion, options).items():
            bound = problems[name]
            fits[name] = bound.model.fit_of(bound.model.configured(bound, "em", {}), outcome)
        return fits

    @property
    def kind_and_size(self) -> tuple[str, int]:
        return self.covariance, self.n_components

    def weak_priors(self) -> dict[str, str]:
        loc, covariance = WEAK_LOC, f"InverseGamma, {_LEARNT}"
        if not self.constraint.is_diagonal:
            loc = "MultivariateNormal(mean, 2.5^2 covariance) of the data"
            covariance = f"InverseWishart, {_LEARNT}"
        if self.constraint.code not in structures.NAMES.values():
            covariance = "log-normal volumes and shapes about the data's"
        return {"weights": WEAK_WEIGHTS, "loc": loc, "covariance": covariance}
