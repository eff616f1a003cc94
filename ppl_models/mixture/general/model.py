"""The mixture of any emissions that users build."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from ppl_models.core.codec import storable
from ppl_models.core.errors import require_known
from ppl_models.inference.ordering import require_order
from ppl_models.mixture.clusterings import CLUSTERINGS
from ppl_models.mixture.general import programs
from ppl_models.mixture.general.bound import BoundUnits
from ppl_models.mixture.general.fit import GeneralMixtureFit
from ppl_models.mixture.general.prepared import PreparedUnits
from ppl_models.mixture.general.specification import COMPONENT_DIMS, GeneralSpecification
from ppl_models.results.partitioned import Partitioned
from ppl_models.workflow.model import Model


@storable("general_mixture")
@dataclass(frozen=True, eq=False, repr=False)
class Mixture(GeneralSpecification, Model[GeneralMixtureFit]):
    """A finite mixture of any emissions: latent classes, mixed columns or regressions.

    Missing cells are summed out exactly. ``fit`` takes ``weights=`` and known ``labels=``.

    Parameters
    ----------
    n_components : int
    emissions : dict
        Maps each observed column, or tuple of columns, to a family's name, a NumPyro distribution
        class or an `Emission`. These channels are independent given the component. A family alone
        means one column called ``"y"``.
    membership : str, optional
        A formula such as ``"age + C(party)"`` for the components' probabilities. Its coefficients,
        ``membership_coef``, replace ``weights``, and sum to zero over the components.
    group : column name, optional
        Rows with one value of this column share a component.
    order_by : optional
        What puts the components in ascending order: a parameter such as ``"weights"``, one entry of
        it such as ``("y_loc_coef", "x")``, or an observed column. The default is the first column.
    priors : "weak", "flat" or dict
        A dict maps parameters to NumPyro distributions, and leaves the rest weak.
    fixed : dict
        Maps parameters to values that are held fixed, with NaN for the free entries.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> answers = {"a": list("nnnyyy"), "b": list("nnnyyy"), "c": list("nnyyyy")}
    >>> fit = ppl.Mixture(2, dict.fromkeys(answers, "categorical")).fit(answers)
    >>> fit.predict().tolist()
    [0, 0, 0, 1, 1, 1]
    """

    fit_class = GeneralMixtureFit
    label_dims = COMPONENT_DIMS
    inputs = ("weights", "labels")
    program = staticmethod(programs.program)
    enumerated_program = staticmethod(programs.enumerated_program)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self._population_parameters
        self._check_choices(names, also_fixable=[self.mixing.name, *self._given_arguments])
        require_order(self.order_by, names, self.observed_columns)

    def bind(
        self,
        data: Any,
        known: Mapping[str, Any] | None = None,
        *,
        weights: Any = None,
        labels: Any = None,
    ) -> BoundUnits:
        return BoundUnits.learn(self, data, known or {}, weights, labels)

    def prepare(self, data: Any, *, weights: Any = None, labels: Any = None) -> PreparedUnits:
        """The one argument of `program` and `enumerated_program`."""
        return self.bind(data, weights=weights, labels=labels).for_programs()

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        if isinstance(problem, Partitioned):
            problem.sample = self.configure(problem.sample, method, options)
        elif isinstance(options.get("init"), str):
            require_known("kind of start", options["init"], CLUSTERINGS)
            problem = replace(problem, partition=options.pop("init"))
        return problem

    @property
    def _on_dask(self) -> ModuleType:
        from ppl_models.mixture.general import partitioned

        return partitioned
