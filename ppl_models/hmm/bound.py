"""A hidden Markov model bound to data: its parameters, its arrays, and what the engines
ask of it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core import columns
from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.core.formulas import Design
from ppl_models.core.parameters import Choices, Coefficients, Layout, Parameter, Simplex, Values
from ppl_models.hmm import kernel, programs
from ppl_models.hmm.checks import SequenceChecks, StepChecks
from ppl_models.hmm.data import Channel, Covariates, Encoding, Prepared, Rows, first_rows, lay_out
from ppl_models.hmm.em import em_step
from ppl_models.hmm.queries import entropy, occupancy
from ppl_models.hmm.sequences import Sequences, as_frame
from ppl_models.hmm.starts import Starter
from ppl_models.inference.alignment import Permutations
from ppl_models.results.bound import BoundModel, digest

if TYPE_CHECKING:
    from ppl_models.hmm.model import HMM

MAX_CELLS = 500_000_000
MAX_TRANSITION_CELLS = 100_000_000
# With fewer sequences than this, leaving one out changes the posterior too much for PSIS.
_PANEL = 10


@storable("bound_hmm")
@dataclass(frozen=True, eq=False)
class BoundHMM(BoundModel):
    """``source`` holds the columns that the model reads, in the user's row order."""

    model: "HMM"
    encoding: Encoding
    source: pd.DataFrame | None

    label_noun = "state"
    program = staticmethod(programs.program)
    em_step = staticmethod(em_step)

    @classmethod
    def learn(cls, model: "HMM", data: Any, known: Any) -> "BoundHMM":
        """``known`` parameter values may declare symbols. ``data`` may be None."""
        source = None if data is None else _read(model, data)
        tables = {**model.fixed, **known}
        profiles = tuple(
            c.emission.profile(
                None if source is None else source[c.column],
                tables.get(c.name(c.emission.arguments[0])),
            )
            for c in model.channels
        )
        if source is None:
            designs = (
                formula and Design.without_data(formula)
                for formula in (model.initial, model.transition)
            )
            return cls(model, Encoding(profiles, *designs), None)  # type: ignore[arg-type]
        sequences = Sequences.of(source, model.sequence, model.order)
        initial = transition = None
        if model.initial is not None:
            initial = Design.learn(model.initial, first_rows(source, sequences, model.initial))
        if model.transition is not None:
            transition = Design.learn(
                model.transition,
                source.iloc[sequences.leaving] if len(sequences.leaving) else source,
            )
        bound = cls(model, Encoding(profiles, initial, transition), source)
        vars(bound)["sequences"] = sequences
        return bound

    def on(self, data: Any) -> "BoundHMM":
        return self._sharing_parameters(replace(self, source=_read(self.model, data)))

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self.model.channels

    @cached_property
    def layout(self) -> Layout:
        states, encoding = self.model.state_labels, self.encoding
        coords: dict[str, tuple[Hashable, ...]] = dict.fromkeys(
            ("state", "from_state", "to_state"), states
        )
        dims: dict[str, tuple[str, ...]] = {}
        for name, design, axes in (
            ("initial", encoding.initial, ("state",)),
            ("transition", encoding.transition, ("from_state", "to_state")),
        ):
            if design is None:
                dims[name] = axes
            else:
                dims[f"{name}_coef"], coords[f"{name}_term"] = (
                    (*axes[:-1], f"{name}_term", axes[-1]),
                    design.terms,
                )
        for channel, profile in zip(self.channels, encoding.profiles, strict=True):
            extra = {channel.name("symbol"): profile.symbols} if profile.symbols else {}
            dims |= channel.named(dict.fromkeys(channel.emission.arguments, ("state", *extra)))
            coords |= extra
        return Layout(dims, coords)

    @cached_property
    def allowed(self) -> dict[str, np.ndarray]:
        """With a formula, ``fixed`` can still rule states and moves out, by zeros under the plain
        name.
        """
        layout = Layout(
            {"initial": ("state",), "transition": ("from_state", "to_state")}, self.layout.coords
        )
        allowed = {}
        for name in layout.dims.keys() - self.layout.dims.keys():
            held = layout.array(name, self.model.fixed.get(name, np.nan))
            allowed[name] = held != 0
            forced = (held == 1) & (allowed[name].sum(-1, keepdims=True) == 1)
            if not (np.isnan(held) | (held == 0) | forced).all() or not allowed[name].any(-1).all():
                raise DataError(
                    f"With a formula, fixed[{name!r}] can only rule things out: use zeros, and "
                    "NaN for "
                    f"the rest, at least one per row. To fix effects, use '{name}_coef'."
                )
        return allowed

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        choices, n_states = (
            Choices(self.model.priors, self.model.fixed, self.layout),
            self.model.n_states,
        )
        parameters: dict[str, Parameter] = {}
        for name, design in (
            ("initial", self.encoding.initial),
            ("transition", self.encoding.transition),
        ):
            if design is None:
                parameters[name] = Simplex.build(name, choices.prior(name), choices.held(name))
                continue
            allowed, coef, reference = self.allowed[name], f"{name}_coef", None
            if name == "transition":
                _require_room(
                    "states^3 x terms^2", n_states**3 * len(design.terms) ** 2, MAX_TRANSITION_CELLS
                )
                # Staying is each row's reference, so that relabelling the states changes no prior.
                reference = np.eye(n_states, dtype=bool)[
                    np.where(allowed.diagonal(), np.arange(n_states), allowed.argmax(1))
                ]
            parameters[coef] = Coefficients.build(
                coef,
                choices.prior(coef),
                choices.held(coef),
                design,
                allowed=allowed,
                reference=reference,
            )
        for channel, profile in zip(self.channels, self.encoding.profiles, strict=True):
            for argument in channel.emission.arguments:
                name = channel.name(argument)
                parameters[name] = channel.emission.parameter(
                    argument, name, choices.prior(name), choices.held(name), profile
                )
        return parameters

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences.of(self.training_data, self.model.sequence, self.model.order)

    @cached_property
    def rows(self) -> Rows:
        frame, sequences, encoding, n_states = (
            self.training_data,
            self.sequences,
            self.encoding,
            self.model.n_states,
        )
        _require_room("rows x states", len(frame) * n_states, MAX_CELLS)
        y = np.stack(
            [
                c.emission.read(frame[c.column], p)[sequences.rows]
                for c, p in zip(self.channels, encoding.profiles, strict=True)
            ]
        )
        initial = transition = None
        if encoding.initial is not None:
            initial = Covariates.of(
                encoding.initial.matrix(first_rows(frame, sequences, encoding.initial.formula))
            )
        if encoding.transition is not None:
            transition = Covariates.of(encoding.transition.matrix(frame.iloc[sequences.leaving]))
            _require_room(
                "distinct covariate rows x states^2",
                len(transition.table) * n_states**2,
                MAX_TRANSITION_CELLS,
            )
        return Rows(sequences.lengths, y, initial, transition)

    @cached_property
    def _has_zeros(self) -> bool:
        if "transition" in self.parameters:
            return bool((self.parameters["transition"].fixed < 1e-30).any())
        return not self.allowed["transition"].all()

    @cached_property
    def _plan(self) -> tuple[kernel.Grid, kernel.Lanes]:
        return kernel.plan(self.sequences.lengths, forgets=not self._has_zeros)

    @property
    def grid(self) -> kernel.Grid:
        return self._plan[0]

    @cached_property
    def prepared(self) -> Prepared:
        return Prepared(
            self.parameters,
            self._plan[1],
            **lay_out(self.rows, self.grid),
            allowed=self.allowed,
            weight=np.ones(()),
            channels=self.channels,
            scalable=False if self._has_zeros else None,
        )

    def engine_data(self) -> Prepared:
        # Under a proper prior the engines keep plain transitions off zero, so one arithmetic will
        # do.
        plain = self.parameters.get("transition")
        interior = plain is not None and not plain.is_flat and not self._has_zeros
        return replace(self.prepared, scalable=True) if interior else self.prepared

    def batches(self, size: int, rng: np.random.Generator) -> list[Prepared]:
        """``size`` counts sequences; a sequence is never cut."""
        lengths, whole = self.sequences.lengths, self.engine_data()
        count = -(-len(lengths) // size)
        # Dealing the sequences out by length makes batches of nearly equal size.
        batch = np.argsort(np.lexsort((rng.random(len(lengths)), lengths))) % count
        parts = [self.rows.take(batch == i) for i in range(count)]
        n_rows = max(part.y.shape[1] for part in parts)
        sizes = [
            max(len(table.table) if table else 0 for table in tables)
            for tables in zip(*((p.initial, p.transition) for p in parts), strict=True)
        ]
        plans = (kernel.plan(part.lengths, at_least=n_rows) for part in parts)
        return [
            replace(
                whole,
                lanes=lanes,
                weight=np.asarray(float(count)),
                **lay_out(part, grid, (sizes[0], sizes[1])),
            )
            for part, (grid, lanes) in zip(parts, plans, strict=True)
        ]

    @cached_property
    def labels(self) -> Permutations:
        channels, profiles = self.channels, self.encoding.profiles

        def sort_keys(values: Values) -> np.ndarray:
            return np.array(
                [
                    key
                    for c, p in zip(channels, profiles, strict=True)
                    for key in c.emission.sort_keys(c.pick(values), p)
                ]
            )

        return self._permutations(("state", "from_state", "to_state"), sort_keys)

    def starts(self, rng: np.random.Generator, count: int | None) -> list[Values]:
        starter = Starter(self, rng)
        return [
            starter.start(index)
            for index in range(count or (1 if self.model.n_states == 1 else 24))
        ]

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Share the rows out differently; and, where the priors tell states apart, swap two."""
        n_states, labels = self.model.n_states, self.labels
        swaps = (
            [
                order
                for order in labels.swaps()[1:]
                if (labels.classes[order] != labels.classes).any()
            ]
            if n_states <= 12
            else []
        )
        swapped = [
            self.nearest(labels.reorder(values, swaps[i])) for i in rng.permutation(len(swaps))[:12]
        ]
        return swapped + (Starter(self, rng).rearranged(values, 12) if n_states > 1 else [])

    @cached_property
    def observed(self) -> np.ndarray:
        """Which sorted rows have a value in any channel."""
        return ~np.isnan(self.rows.y).all(0)

    @property
    def n_observations(self) -> int:
        return int(self.observed.sum())

    @cached_property
    def fingerprint(self) -> str:
        frame, rows = self.training_data, self.sequences.rows
        parts = []
        for channel, y in sorted(
            zip(self.channels, self.rows.y, strict=True), key=lambda pair: str(pair[0].column)
        ):
            discrete = channel.emission.is_discrete
            parts += [
                discrete,
                pd.factorize(frame[channel.column].iloc[rows])[0] if discrete else y,
            ]
        return digest(*parts)

    def checks(self, unit: str | None = None) -> Any:
        unit = unit or ("sequence" if len(self.sequences.lengths) >= _PANEL else "step")
        return self._choose_unit(unit, {"sequence": SequenceChecks, "step": StepChecks})

    def hiding(self, sorted_rows: np.ndarray) -> "BoundHMM":
        """The same model and data, with the observations of some rows missing."""
        hidden = self._sharing_parameters(replace(self))
        vars(hidden).update(
            sequences=self.sequences,
            rows=self.rows._replace(y=np.where(sorted_rows, np.nan, self.rows.y)),
        )
        return hidden

    def occupancy(self, values: Values) -> np.ndarray:
        return occupancy(self, values)

    def entropy(self, values: Values) -> float:
        return entropy(self, values)


def _read(model: "HMM", data: Any) -> pd.DataFrame:
    return columns.select(as_frame(data, list(model.emissions)), model.columns)


def _require_room(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"This model needs {what} = {size:,}, and the limit is {limit:,}. Use fewer states, "
            "terms or rows."
        )
