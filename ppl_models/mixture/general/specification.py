"""What a user says of a mixture of any emissions, and the parts that follow from it."""

from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from numpy.typing import ArrayLike

from ppl_models.core.errors import DataError, require_count, require_room
from ppl_models.core.parameters.priors import Prior
from ppl_models.inference.ordering import OrderBy
from ppl_models.observations.channel import Channel
from ppl_models.observations.specification import ChannelSpecification, Emissions
from ppl_models.regression.predictor import Predictor
from ppl_models.regression.probabilities import ConstantProbabilities, LabelProbabilities, Logit
from ppl_models.regression.terms import Formula, parse
from ppl_models.tables import columns

MAX_COMPONENTS = 256
COMPONENT_DIMS = ("component",)
MEMBERSHIP = "membership"


@dataclass(frozen=True, eq=False, repr=False)
class GeneralSpecification(ChannelSpecification):
    """The arguments of `Mixture`, which describes them."""

    n_components: int
    emissions: Emissions
    membership: str | None = None
    group: Hashable = None
    _: KW_ONLY
    order_by: OrderBy = None
    priors: str | Mapping[str, Prior] = "weak"
    fixed: Mapping[str, ArrayLike] = field(default_factory=dict)

    label_dim = "component"

    def __post_init__(self) -> None:
        require_count("n_components", self.n_components)
        require_room("n_components", self.n_components, MAX_COMPONENTS, "Use fewer.")
        self._check_emissions()
        if any(channel.variant.ar for channel in self.channels):
            raise DataError("ar= needs rows in order, and a mixture's have none. Use ppl.HMM.")
        if self.group is not None and not columns.is_name(self.group):
            raise DataError(
                f"group= takes the name of one column, not a {type(self.group).__name__}. Put the "
                "values in a column of the frame."
            )
        if self.group in self.observed_columns:
            raise DataError(f"{self.group!r} cannot be both the group and an observed column.")
        for prefix, formula in self.formulas.items():
            if formula.lags:
                raise DataError(
                    f"The formula of {prefix!r} has a lag(), but a mixture's rows have no order. "
                    "Compute the lag as a column, or use a ppl.HMM."
                )
        for channel in self.channels:
            self.given(channel)
            for argument in channel.regressed:
                self._refuse_own_columns(channel.name(argument), channel.columns)
        if self.membership is not None:
            self._refuse_own_columns(MEMBERSHIP, tuple(self.observed_columns))

    def _refuse_own_columns(self, prefix: str, explained: tuple[Hashable, ...]) -> None:
        for name in self.formulas[prefix].columns:
            if name in explained:
                raise DataError(
                    f"The formula of {prefix!r} reads {name!r}, which it is meant to explain. "
                    "Leave that column out of the formula."
                )

    @property
    def sizes(self) -> tuple[int]:
        """The number of components in each layer, of which there is one."""
        return (self.n_components,)

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        """Each formula, by its parameters' prefix: ``membership`` or ``<column>_<argument>``."""
        own = {} if self.membership is None else {MEMBERSHIP: parse(self.membership)}
        return own | self.emission_formulas

    @cached_property
    def mixing(self) -> LabelProbabilities:
        """The probabilities of a unit's component, before anything is observed."""
        if self.membership is None:
            return ConstantProbabilities("weights", COMPONENT_DIMS)
        return Logit(MEMBERSHIP, COMPONENT_DIMS, self.formulas[MEMBERSHIP].random)

    @property
    def parts(self) -> tuple[LabelProbabilities | Channel, ...]:
        """The parts of the model that have parameters."""
        return (self.mixing, *self.channels)

    @cached_property
    def predictors(self) -> list[Predictor]:
        """The linear predictor of each formula."""
        own = [self.mixing.predictor] if self.mixing.predictor else []
        return [*own, *(each for c in self.channels for each in c.predictors.values())]

    @property
    def key_columns(self) -> list[Hashable]:
        """The columns that name groups and subjects."""
        return [name for name in dict.fromkeys([self.group, self.subject]) if name is not None]

    @cached_property
    def columns(self) -> list[Hashable]:
        """Every column that new data must have."""
        return list(dict.fromkeys([*self.modelled_columns, *self.key_columns]))
