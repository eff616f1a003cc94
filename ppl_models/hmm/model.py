"""The specification of a hidden Markov model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, require_count, require_known
from ppl_models.core.formulas import variables
from ppl_models.hmm import programs
from ppl_models.hmm.bound import BoundHMM
from ppl_models.hmm.data import Channel
from ppl_models.hmm.emissions import EMISSIONS
from ppl_models.hmm.fit import HMMFit
from ppl_models.workflow.model import Model

MAX_STATES = 256


@storable("hmm")
@dataclass(frozen=True, eq=False, repr=False)
class HMM(Model[HMMFit]):
    """A hidden Markov model, whose initial and transition probabilities may depend on covariates.

    Parameters
    ----------
    states : int or list
        The number of hidden states, or their names.
    emissions : dict or str
        Maps each observed column to its family, ``"categorical"`` or ``"normal"``. The columns are
        independent given the state. A family's name alone means one column called ``"y"``.
    initial, transition : str, optional
        Formulas such as ``"age + C(group)"``. The covariates of row ``t`` drive the step from ``t``
        to ``t + 1``; those of the initial state must be constant within a sequence.
    sequence, order : column name, optional
        What tells sequences apart, and what sorts the rows of each. Without them the rows are one
        sequence, in the order given. Successive rows are one step apart whatever their ``order``.
    priors : "weak", "flat" or dict
        A dict maps parameters to NumPyro distributions, and leaves the rest weak.
    fixed : dict
        Maps parameters to values that are held fixed, with NaN for the free entries.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> panel = ppl.datasets.simulate_panel(seed=1).data
    >>> model = ppl.HMM(2, {"rt": "normal"}, transition="reward", sequence="subject", order="trial")
    >>> fit = model.fit(panel)
    >>> fit.params["rt_loc"].values.round(1)
    array([5.5, 6.4])
    >>> fit.decode(panel).index.equals(panel.index)
    True
    """

    states: int | Sequence[Hashable]
    emissions: Any
    _: KW_ONLY
    initial: str | None = None
    transition: str | None = None
    sequence: Hashable = None
    order: Hashable = None
    priors: Any = "weak"
    fixed: Mapping[str, Any] = field(default_factory=dict)

    program = staticmethod(programs.program)
    enumerated_program = staticmethod(programs.enumerated_program)
    fit_class = HMMFit

    def __post_init__(self) -> None:
        if hasattr(self.states, "__iter__") and not isinstance(self.states, str):
            object.__setattr__(self, "states", tuple(self.states))
        require_count("The number of states", self.n_states)
        if self.n_states > MAX_STATES:
            raise DataError(f"{self.n_states:,} states is more than the limit of {MAX_STATES}.")
        if len(set(self.state_labels)) < self.n_states:
            raise DataError(
                f"The names of the states must differ, but are {listed(self.state_labels)}."
            )
        emissions = {"y": self.emissions} if isinstance(self.emissions, str) else self.emissions
        if not isinstance(emissions, Mapping) or not emissions:
            raise DataError(
                "emissions must map at least one column to a family, as in {'y': 'normal'}."
            )
        object.__setattr__(self, "emissions", dict(emissions))
        for family in emissions.values():
            require_known("emission family", family, EMISSIONS)
        for formula in (self.initial, self.transition):
            if not isinstance(formula, str | None) or formula == "":
                raise DataError(f"A formula is text such as 'age + group', not {formula!r}.")
        if self.initial:
            variables(self.initial)
        if self.transition:
            variables(self.transition)
        chain = [
            name if getattr(self, name) is None else f"{name}_coef"
            for name in ("initial", "transition")
        ]
        names = chain + [
            c.name(argument) for c in self.channels for argument in c.emission.arguments
        ]
        self._check_choices(names, also_fixable=["initial", "transition"])

    @property
    def n_states(self) -> int:
        return len(self.states) if isinstance(self.states, tuple) else self.states  # type: ignore[return-value]

    @property
    def state_labels(self) -> tuple[Hashable, ...]:
        return self.states if isinstance(self.states, tuple) else tuple(range(self.n_states))

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        return tuple(
            Channel(column, EMISSIONS[family]) for column, family in self.emissions.items()
        )

    @property
    def columns(self) -> list[Hashable]:
        """Every column that the model reads."""
        covariates = [
            name
            for formula in (self.initial, self.transition)
            if formula
            for name in variables(formula)
        ]
        return [
            *(name for name in (self.sequence, self.order) if name is not None),
            *self.emissions,
            *covariates,
        ]

    def bind(self, data: Any, known: Mapping[str, Any] | None = None) -> BoundHMM:
        return BoundHMM.learn(self, data, known or {})

    def weak_priors(self) -> dict[str, str]:
        dirichlet, normal = (
            "Dirichlet, one imagined observation per row",
            "Normal(0, 2.5) per sd of each covariate",
        )
        described = {
            (f"{name}_coef" if getattr(self, name) else name): normal
            if getattr(self, name)
            else dirichlet
            for name in ("initial", "transition")
        }
        for channel in self.channels:
            described |= channel.named(
                dict(zip(channel.emission.arguments, channel.emission.weak_priors, strict=True))
            )
        return described
