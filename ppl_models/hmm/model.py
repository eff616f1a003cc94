"""The specification of a hidden Markov model, and of a mixture of them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, require_count, require_known
from ppl_models.core.parameters import Layout
from ppl_models.hmm import gaps, programs
from ppl_models.hmm.bound import BoundHMM
from ppl_models.hmm.channels import Channel
from ppl_models.hmm.emissions import Emission
from ppl_models.hmm.fit import HMMFit, HMMMixtureFit
from ppl_models.hmm.formulas import Formula, parse
from ppl_models.hmm.keys import bind_each
from ppl_models.tables import columns
from ppl_models.tables.keys import Key, key_names
from ppl_models.workflow.model import Model

MAX_STATES = 256
MAX_NORMAL_COLUMNS = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarkovModel[Result: HMMFit](Model[Result]):
    """What `HMM` and `HMMMixture` share. Each adds ``states`` and ``emissions``."""

    states: Any
    emissions: Any
    initial: str | None = None
    transition: str | None = None
    sequence: Key = None
    order: Hashable = None
    gaps: str | None = None
    known: Hashable = None
    weights: Hashable = None
    priors: Any = "weak"
    fixed: Mapping[str, Any] = field(default_factory=dict)

    program = staticmethod(programs.program)
    enumerated_program = staticmethod(programs.enumerated_program)

    def __post_init__(self) -> None:
        if hasattr(self.states, "__iter__") and not isinstance(self.states, str):
            object.__setattr__(self, "states", tuple(self.states))
        require_count("The number of states", self._n_own_states)
        if self.n_states > MAX_STATES:
            raise DataError(f"{self.n_states:,} states is more than the limit of {MAX_STATES}.")
        if len(set(self.state_labels)) < self.n_states:
            raise DataError(f"The names of the states must differ, but are {listed(self.states)}.")
        emissions = self.emissions if isinstance(self.emissions, Mapping) else {"y": self.emissions}
        if not emissions:
            raise DataError(
                "emissions must map at least one column to a family, as in {'y': 'normal'}."
            )
        object.__setattr__(self, "emissions", dict(emissions))
        self._check_roles()
        given = [c.name(name) for c in self.channels for name in c.family.given]
        fixable = [*self.chain_stems, *given]
        self._check_choices(
            [name for name in self.weak_priors() if not name.endswith("_z")], fixable
        )
        self._check_formulas()
        for channel in self.channels:
            self.given(channel)

    def _check_roles(self) -> None:
        if isinstance(self.sequence, list | tuple):
            names = list(dict.fromkeys(self.sequence))
            object.__setattr__(self, "sequence", names if len(names) > 1 else [*names, None][0])
        roles = [("sequence", name) for name in self.key_columns]
        for role, name in [*roles, *((r, getattr(self, r)) for r in ("order", "known", "weights"))]:
            if name is not None and not columns.is_name(name):
                several = ", or a list of names" * (role == "sequence")
                raise DataError(
                    f"{role}= takes the name of one column{several}, not a {type(name).__name__}. "
                    "Put the values in a column of the frame."
                )
        if self.gaps is not None:
            require_known("choice of gaps", self.gaps, gaps.CHOICES)
        if self.gaps == "missing" and self.order is None:
            raise DataError("gaps='missing' needs order=, the column in which to look for holes.")

    def _check_formulas(self) -> None:
        if len(set(self.observed_columns)) < len(self.observed_columns):
            raise DataError(
                "A column can be in one channel only, but these are "
                f"{listed(self.observed_columns)}."
            )
        if len({formula.subject for formula in self.formulas.values()} - {None}) > 1:
            raise DataError("All random intercepts must be for the same column.")
        unpooled = [
            "initial",
            *(
                c.name(a)
                for c in self.channels
                for a, kind in c.family.arguments.items()
                if kind.n_axes
            ),
        ]
        symbolic = [c.columns[0] for c in self.channels if c.family.is_symbolic]
        for stem, formula in self.formulas.items():
            if formula.subject and stem in unpooled:
                raise DataError(
                    f"{stem!r} takes no random intercept; transitions and single numbers do."
                )
            if formula.lags and stem in ("initial", "transition"):
                raise DataError(
                    "lag() is for emissions. A row's own covariates already drive the next step."
                )
            if any(source in symbolic for source, _ in formula.lags.values()):
                raise DataError("lag() needs a numeric column, not a categorical one.")

    @property
    def n_clusters(self) -> int:
        return 1

    @property
    def _n_own_states(self) -> int:
        return len(self.states) if isinstance(self.states, tuple) else self.states

    @property
    def n_states(self) -> int:
        return self.n_clusters * self._n_own_states

    @property
    def state_labels(self) -> tuple[Hashable, ...]:
        return self.states if isinstance(self.states, tuple) else tuple(range(self._n_own_states))

    @property
    def is_stationary(self) -> bool:
        return self.initial == "stationary"

    @property
    def chain_stems(self) -> tuple[str, ...]:
        return ("transition",) if self.is_stationary else ("initial", "transition")

    @property
    def held(self) -> Mapping[str, Any]:
        """``fixed``, and whatever else the model's structure holds still."""
        return self.fixed

    @cached_property
    def _specified(self) -> dict[Channel, Emission]:
        specified, offset = dict[Channel, Emission](), 0
        for key, given in self.emissions.items():
            emission = given if isinstance(given, Emission) else Emission(given)
            family, names = emission.resolved, key if isinstance(key, tuple) else (key,)
            if family.is_vector != (len(names) > 1):
                need = "a tuple of several columns" if family.is_vector else "one column"
                raise DataError(f"{emission!r} needs {need}, not {key!r}.")
            if "covariance_matrix" in family.arguments and len(names) > MAX_NORMAL_COLUMNS:
                raise DataError(
                    f"A multivariate normal is limited to {MAX_NORMAL_COLUMNS} columns."
                )
            regressed = tuple(name for name in family.arguments if name in emission.settings)
            pooled = tuple(name for name in regressed if parse(emission.settings[name]).subject)
            channel = Channel(names, offset, family, regressed, pooled).apart_from(specified)
            specified[channel] = emission
            offset += len(names)
        return specified

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        return tuple(self._specified)

    def given(self, channel: Channel) -> dict[str, Any]:
        """The number, or the column, behind each argument that is not estimated."""
        given = {}
        for name in channel.family.given:
            source = self._specified[channel].settings.get(name, self.fixed.get(channel.name(name)))
            if source is None and not channel.family.is_vector:
                raise DataError(
                    f"{channel.columns[0]!r} needs its {name}: ppl.Emission(family, {name}=a "
                    "number or a column)."
                )
            if source is not None:
                if not isinstance(source, str):
                    require_count(name, source)
                given[name] = source
        return given

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        """By stem: ``initial``, ``transition`` or ``<column>_<argument>``."""
        texts = {stem: getattr(self, stem) for stem in self.chain_stems}
        texts |= {
            c.name(name): emission.settings[name]
            for c, emission in self._specified.items()
            for name in c.regressed
        }
        return {stem: parse(text) for stem, text in texts.items() if text is not None}

    @property
    def subject(self) -> str | None:
        return next(
            (formula.subject for formula in self.formulas.values() if formula.subject), None
        )

    @property
    def longest_lag(self) -> int:
        return max(
            (steps for formula in self.formulas.values() for _, steps in formula.lags.values()),
            default=0,
        )

    @cached_property
    def observed_columns(self) -> list[Hashable]:
        return [name for channel in self.channels for name in channel.columns]

    @property
    def key_columns(self) -> list[Hashable]:
        """The columns that tell sequences apart."""
        return key_names(self.sequence)

    @cached_property
    def columns(self) -> list[Hashable]:
        """Every column that new data must have."""
        keys = (name for name in (*self.key_columns, self.order) if name is not None)
        covariates = (name for formula in self.formulas.values() for name in formula.columns)
        given = (
            source
            for c in self.channels
            for source in self.given(c).values()
            if isinstance(source, str)
        )
        return list(dict.fromkeys([*keys, *self.observed_columns, *covariates, *given]))

    def bind(self, data: Any, known: Mapping[str, Any] | None = None) -> BoundHMM:
        return BoundHMM.learn(self, data, known or {})

    def bind_each(self, data: Any, by: Any, **inputs: Any) -> dict[Hashable, Any]:
        return bind_each(self, data, by) or super().bind_each(data, by)

    @property
    def _on_dask(self) -> Any:
        from ppl_models.hmm import partitioned

        return partitioned

    def weak_priors(self) -> dict[str, str]:
        plain = dict.fromkeys(self.chain_stems, "Dirichlet, one imagined observation per row")
        plain |= {
            c.name(name): kind.weak
            for c in self.channels
            for name, kind in c.family.arguments.items()
        }
        described = {}
        for stem, weak in plain.items():
            if stem not in self.formulas:
                described[stem] = weak
                continue
            described[f"{stem}_coef"] = "Normal(0, 2.5) per sd of each covariate"
            if self.formulas[stem].subject:
                described |= {
                    f"{stem}_sd": "Gamma(2), with mean 1 or the sd of the data",
                    f"{stem}_z": "Normal(0, 1)",
                }
        return described


@storable("hmm")
@dataclass(frozen=True, eq=False, repr=False)
class HMM(MarkovModel[HMMFit]):
    """A hidden Markov model, any part of which may depend on covariates.

    Parameters
    ----------
    states : int or list
        The number of hidden states, or their names.
    emissions : dict
        Maps each observed column, or tuple of columns, to a family's name, a NumPyro distribution
        class or an `Emission`. These channels are independent given the state. A family alone means
        one column called ``"y"``.
    initial, transition : str, optional
        Formulas such as ``"age + C(group)"``. The covariates of row ``t`` drive the step from ``t``
        to ``t + 1``; those of the initial state must be constant within a sequence. ``transition``
        may hold ``(1 | subject)``, and ``initial`` may be ``"stationary"``.
    sequence, order : column name, optional
        What tells sequences apart, which may be a list of columns, and what sorts the rows of each.
        Without them the rows are one sequence, in the order given.
    gaps : {"missing", "ignore"}, optional
        What holes in a regular ``order`` mean. ``"missing"`` takes unobserved steps through them,
        and ``"ignore"`` takes successive rows as one step apart. Without it, holes earn a warning.
    known : column name, optional
        Each row's state where it is known, and a missing value elsewhere.
    weights : column name, optional
        How many times each sequence counts.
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

    fit_class = HMMFit


@storable("hmm_mixture")
@dataclass(frozen=True, eq=False, repr=False, init=False)
class HMMMixture(MarkovModel[HMMMixtureFit]):
    """Clusters of whole sequences, each cluster with a hidden Markov model of its own.

    It is one chain whose states are named ``"<cluster>:<state>"``, with no moves between clusters.
    So it takes every keyword of `HMM`, and ``initial`` chooses the cluster as well as the state.

    Parameters
    ----------
    clusters : int
    states : int or list
        The states of each cluster.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> sequences = [list("abababab"), list("cdcdcdcd"), list("babababa"), list("dcdcdcdc")]
    >>> ppl.HMMMixture(2, 2, "categorical").fit(sequences).predict().tolist()
    [0, 1, 0, 1]
    """

    clusters: int

    fit_class = HMMMixtureFit

    def __init__(self, clusters: int, states: Any, emissions: Any, **options: Any) -> None:
        require_count("The number of clusters", clusters)
        if options.get("initial") == "stationary":
            raise DataError(
                "A mixture has no one stationary distribution: 'initial' holds its weights."
            )
        object.__setattr__(self, "clusters", clusters)
        MarkovModel.__init__(self, states=states, emissions=emissions, **options)

    @property
    def n_clusters(self) -> int:
        return self.clusters

    @property
    def state_labels(self) -> tuple[Hashable, ...]:
        own = super().state_labels
        return tuple(f"{cluster}:{state}" for cluster in range(self.clusters) for state in own)

    @cached_property
    def held(self) -> Mapping[str, Any]:
        layout = Layout({"transition": ("state", "state")}, {"state": self.state_labels})
        cluster = np.arange(self.n_states) // self._n_own_states
        transition = layout.array("transition", self.fixed.get("transition", np.nan))
        return {**self.fixed, "transition": np.where(cluster[:, None] == cluster, transition, 0)}
