"""What a user says of a hidden Markov model, and the parts that follow from it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from ppl_models.core.errors import DataError, listed, require_count, require_known, require_room
from ppl_models.core.frozen import Fields
from ppl_models.core.parameters import Layout
from ppl_models.core.parameters.priors import Prior
from ppl_models.hmm import move_formulas
from ppl_models.hmm.continuous import rates
from ppl_models.hmm.continuous.timescale import UNITS
from ppl_models.hmm.data.known import named
from ppl_models.hmm.dwell import DWELL_PARAMETERS, Dwell, without_staying
from ppl_models.hmm.transitions import INITIAL_DIMS, MOVE_DIMS, Transition
from ppl_models.inference.ordering import OrderBy
from ppl_models.observations.channel import Channel
from ppl_models.observations.specification import ChannelSpecification, Emissions
from ppl_models.regression.predictor import Predictor
from ppl_models.regression.probabilities import ConstantProbabilities, LabelProbabilities, Logit
from ppl_models.regression.terms import Formula, parse
from ppl_models.tables import columns
from ppl_models.tables.keys import Key, key_names

MAX_STATES = 256
MAX_AR, MAX_HISTORIES = 100, 8192
GAPS = ("missing", "ignore")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarkovSpecification(ChannelSpecification):
    """The arguments of `HMM` and `HMMMixture`, which `HMM` describes."""

    states: int | Sequence[Hashable]
    emissions: Emissions
    initial: str | None = None
    transition: str | move_formulas.MoveTexts | None = None
    sequence: Key = None
    order: Hashable = None
    time: Hashable = None
    time_unit: str | None = None
    exact: Hashable | Sequence[Hashable] = None
    dwell: str | None = None
    gaps: str | None = None
    known: Hashable = None
    weights: Hashable = None
    order_by: OrderBy = None
    priors: str | Mapping[str, Prior] = "weak"
    fixed: Mapping[str, ArrayLike] = field(default_factory=dict)

    label_dim = "state"

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        kept, states = super()._converted(given), given["states"]
        if isinstance(states, Iterable) and not isinstance(states, str):
            kept["states"] = tuple(states)
        if isinstance(sequence := given.get("sequence"), list | tuple):
            names = list(dict.fromkeys(sequence))
            kept["sequence"] = names if len(names) > 1 else [*names, None][0]
        if isinstance(exact := given.get("exact"), Iterable) and not isinstance(exact, str | tuple):
            kept["exact"] = tuple(exact)
        if isinstance(transition := given.get("transition"), Mapping):
            kept["transition"] = dict(transition) or None
        return kept

    def __post_init__(self) -> None:
        require_count("The number of states", self._n_own_states)
        if self.n_states > MAX_STATES:
            raise DataError(f"{self.n_states:,} states is more than the limit of {MAX_STATES}.")
        if len(set(self.state_labels)) < self.n_states:
            raise DataError(
                f"The names of the states must differ, but are {listed(self.state_labels)}."
            )
        self._check_roles()
        self._check_time()
        if self.emissions:
            self._check_emissions()
        elif self.known is None:
            raise DataError(
                "emissions must map at least one column to a family, as in {'y': 'normal'}. If the "
                "states themselves are observed, name their column in known=."
            )
        self._check_dwell()
        self._check_formulas()
        self._check_autoregressions()

    def _check_roles(self) -> None:
        roles = [("order", self.order), ("known", self.known), ("weights", self.weights)]
        roles.append(("time", self.time))
        for role, name in [*roles, *(("sequence", name) for name in self.key_columns)]:
            if name is not None and not columns.is_name(name):
                several = ", or a list of names" * (role == "sequence")
                raise DataError(
                    f"{role}= takes the name of one column{several}, not a {type(name).__name__}. "
                    "Put the values in a column of the frame."
                )
        if self.gaps is not None:
            require_known("choice of gaps", self.gaps, GAPS)
        if self.gaps == "missing" and self.order is None:
            raise DataError("gaps='missing' needs order=, the column in which to look for holes.")

    def _check_time(self) -> None:
        if self.time is None:
            needing = {"exact=": self.exact, "time_unit=": self.time_unit}
            for name in (name for name, value in needing.items() if value is not None):
                raise DataError(f"{name} needs time=, the column of each row's time.")
            return
        for name, value in {"order=": self.order, "gaps=": self.gaps}.items():
            if value is not None:
                raise DataError(f"time= sorts the rows and measures their gaps. Leave {name} out.")
        if self.time_unit is not None:
            require_known("time_unit", self.time_unit, UNITS)
        require_room(
            "With time=, the number of states", self.n_states, rates.MAX_STATES, "Use fewer."
        )
        if not isinstance(self.fixed, Mapping):
            raise DataError(
                "fixed must map parameter names to values, with NaN for the free entries."
            )

    def _check_dwell(self) -> None:
        if self.dwell is None:
            return
        require_known("distribution of stays", self.dwell, DWELL_PARAMETERS)
        if self.time is not None:
            raise DataError("dwell= counts a stay in rows, and time= in time. Use one of them.")
        if self._n_own_states < 2:
            raise DataError("dwell= needs at least two states, or no stay would ever end.")
        if self.initial == "stationary":
            raise DataError(
                "With dwell=, a sequence's first stay begins at its first row, so its start is not "
                "stationary. Leave initial out."
            )

    def _check_formulas(self) -> None:
        symbolic = [c.columns[0] for c in self.channels if c.family.is_symbolic]
        for prefix, formula in self.formulas.items():
            if formula.lags and prefix in ("initial", self._moves_name):
                raise DataError(
                    "lag() is for emissions. A row's own covariates already drive the next step."
                )
            if any(source in symbolic for source, _ in formula.lags.values()):
                raise DataError("lag() needs a numeric column, not a categorical one.")

    def _check_autoregressions(self) -> None:
        for channel in (c for c in self.channels if c.variant.ar):
            if self.dwell is not None or self.time is not None:
                raise DataError("ar= does not go with dwell= or time=. Put lag() in a formula.")
            if any(self.formulas[channel.name(name)].lags for name in channel.regressed):
                raise DataError("An emission takes ar= or lag(), but not both.")
            require_room("The order in ar=", channel.variant.ar, MAX_AR, "Use lag() instead.")
            require_room("States^(ar + 1)", self.n_histories, MAX_HISTORIES, "Use lag() instead.")

    @property
    def n_clusters(self) -> int:
        return 1

    @property
    def _n_own_states(self) -> int:
        return len(self.states) if isinstance(self.states, tuple) else cast(int, self.states)

    @property
    def parts(self) -> tuple[LabelProbabilities | rates.Rates | Dwell | Channel, ...]:
        """The first state, the moves, any stays and each channel."""
        return (*self.chain.estimated, *filter(None, [self.chain.dwell]), *self.channels)

    @property
    def n_histories(self) -> int:
        """How many states the recursions carry: with ``ar=``, those of several rows at once."""
        return self.n_states ** (1 + max((c.variant.ar for c in self.channels), default=0))

    @property
    def n_states(self) -> int:
        return self.n_clusters * self._n_own_states

    @property
    def own_state_labels(self) -> tuple[Hashable, ...]:
        """The names of the states of one cluster."""
        return self.states if isinstance(self.states, tuple) else tuple(range(self._n_own_states))

    @property
    def state_labels(self) -> tuple[Hashable, ...]:
        return self.own_state_labels

    def _named(self, name: Hashable) -> np.ndarray:
        """Which states have this name: one, or in a mixture perhaps one of each cluster."""
        if not (chosen := named(name, self.state_labels, self.n_clusters)).any():
            require_known("state", name, self.own_state_labels)
        return chosen

    @cached_property
    def exact_states(self) -> tuple[int, ...]:
        """The positions of the states whose entries are seen exactly."""
        if self.exact is None:
            return ()
        labels, chosen = self.state_labels, np.zeros(self.n_states, bool)
        is_several = isinstance(self.exact, tuple) and self.exact not in labels
        for name in cast(tuple[Hashable, ...], self.exact) if is_several else (self.exact,):
            if isinstance(name, bool):
                raise DataError(f"exact= takes states, out of {listed(labels)}, and not {name!r}.")
            chosen |= self._named(name)
        return tuple(np.flatnonzero(chosen).tolist())

    @property
    def _moves_name(self) -> str:
        return "transition" if self.time is None else "rate"

    def _moves_in(self, fixed: Mapping[str, ArrayLike]) -> np.ndarray:
        """The transition probabilities or the rates among ``fixed``, with NaN for the free ones."""
        name = self._moves_name
        layout = Layout({name: MOVE_DIMS}, dict.fromkeys(MOVE_DIMS, self.state_labels))
        return layout.array(name, fixed.get(name, np.nan))

    @cached_property
    def all_fixed(self) -> Mapping[str, ArrayLike]:
        """``fixed``, and whatever else the model's structure fixes."""
        if self.dwell is None and self.n_clusters == 1:
            return self.fixed
        cluster = np.arange(self.n_states) // self._n_own_states
        moves = np.where(cluster[:, None] == cluster, self._moves_in(self.fixed), 0)
        return {**self.fixed, self._moves_name: without_staying(moves) if self.dwell else moves}

    @cached_property
    def chain(self) -> Transition:
        def probabilities(name: str, dims: tuple[str, ...]) -> LabelProbabilities:
            if name not in self.formulas:
                return ConstantProbabilities(name, dims)
            return Logit(name, dims, self.formulas[name].random)

        initial = None if self.initial == "stationary" else probabilities("initial", INITIAL_DIMS)
        if self.time is not None:
            return Transition(initial, self._rates())
        moves = probabilities("transition", MOVE_DIMS)
        if self.dwell is None:
            return Transition(initial, moves)
        absorbing = self._moves_in(self.all_fixed).diagonal() == 1
        if isinstance(moves, Logit):
            moves = replace(moves, has_reference=False)
        return Transition(initial, moves, Dwell(self.dwell, tuple(absorbing.tolist())))

    def _rates(self) -> rates.Rates:
        name, formula = self._moves_name, self.formulas.get(self._moves_name)
        moves = rates.allowed_moves(name, self._moves_in(self.all_fixed), has_formula=bool(formula))
        predictor = formula and Predictor(name, MOVE_DIMS, 1, formula.random)
        return rates.Rates(name, MOVE_DIMS, self.n_states, moves, self.exact_states, predictor)

    @cached_property
    def predictors(self) -> list[Predictor]:
        """The linear predictor of each formula."""
        of_chain = (each.predictor for each in self.chain.estimated if each.predictor)
        return [*of_chain, *(each for c in self.channels for each in c.predictors.values())]

    @cached_property
    def by_move(self) -> list[move_formulas.MoveFormula]:
        """The formulas of single moves, if ``transition`` gives such."""
        if not isinstance(self.transition, Mapping):
            return []
        return move_formulas.read_moves(self.transition, self._named)

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        """By prefix: ``initial``, ``transition`` or ``rate``, and ``<column>_<argument>``."""
        initial = None if self.initial == "stationary" else self.initial
        texts = {"initial": initial, self._moves_name: None if self.by_move else self.transition}
        of_chain = {prefix: parse(text) for prefix, text in texts.items() if text is not None}
        if self.by_move:
            of_chain[self._moves_name] = move_formulas.joined(self.by_move)
        return of_chain | self.emission_formulas

    @property
    def lags(self) -> set[tuple[Hashable, int]]:
        """The columns that a row reads from earlier rows, each with how far back it looks."""
        in_formulas = (lag for each in self.formulas.values() for lag in each.lags.values())
        return {
            *in_formulas,
            *((c.columns[0], c.variant.ar) for c in self.channels if c.variant.ar),
        }

    @property
    def longest_lag(self) -> int:
        return max((steps for _, steps in self.lags), default=0)

    @property
    def key_columns(self) -> list[Hashable]:
        """The columns that tell sequences apart."""
        return key_names(self.sequence)

    @property
    def sorted_by(self) -> Hashable:
        """The column that puts a sequence's rows in order, if there is one."""
        return self.order if self.time is None else self.time

    @property
    def response_columns(self) -> list[Hashable]:
        """What the model explains: the observed columns or, if there are none, the states."""
        return self.observed_columns or [self.known]

    @cached_property
    def columns(self) -> list[Hashable]:
        """Every column that new data must have."""
        keys = (name for name in (*self.key_columns, self.sorted_by) if name is not None)
        return list(dict.fromkeys([*keys, *self.response_columns, *self.modelled_columns]))

    @property
    def feeds_forward(self) -> bool:
        """Whether later rows read a row's observed values, as lags or to drive the transition.

        An exact entry counts too, as it decides when its own row comes and whether another does.
        """
        formulas = self.formulas
        read_later = {source for source, _ in self.lags}
        if self._moves_name in formulas:
            read_later.update(formulas[self._moves_name].columns)
        return bool(self.exact_states) or not read_later.isdisjoint(self.response_columns)

    @property
    def is_scored_ahead(self) -> bool:
        """Whether a row is checked given the earlier rows, as it cannot be given all the others."""
        return self.feeds_forward or self.dwell is not None
