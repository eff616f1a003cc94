"""A hidden Markov model's parameters: their names, axes, priors and fixed entries."""

from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models.core.errors import DataError, require_room
from ppl_models.core.parameters import Choices, Elementwise, Layout, Parameter, Simplex, priors
from ppl_models.hmm.channels import Channel
from ppl_models.hmm.emissions import Profile, arguments
from ppl_models.hmm.encoding import Encoding
from ppl_models.regression.coefficients import Coefficients
from ppl_models.regression.directions import AngleSlopes
from ppl_models.regression.slopes import Slopes

if TYPE_CHECKING:
    from ppl_models.hmm.model import MarkovModel

MAX_TRANSITION_CELLS = 100_000_000
STATE_DIMS = ("state", "from_state", "to_state")
_CHAIN_DIMS = {"initial": ("state",), "transition": ("from_state", "to_state")}


SMALLER = "Use fewer states, terms or rows."


class Parameterisation:
    """``like`` is one for the same model and symbols, whose layout and chain can be shared."""

    def __init__(
        self, model: "MarkovModel", encoding: Encoding, like: "Parameterisation | None" = None
    ) -> None:
        self.model, self.encoding, self._like = model, encoding, like
        if like:
            vars(self).update(layout=like.layout, allowed=like.allowed)

    @cached_property
    def layout(self) -> Layout:
        model, encoding = self.model, self.encoding
        coords: dict[str, tuple[Hashable, ...]] = dict.fromkeys(STATE_DIMS, model.state_labels)
        dims: dict[str, tuple[str, ...]] = {}

        def add(stem: str, own: tuple[str, ...], term_axis: int) -> None:
            if stem not in encoding.designs:
                dims[stem] = own
                return
            coords[f"{stem}_term"] = encoding.designs[stem].terms
            dims[f"{stem}_coef"] = (*own[:term_axis], f"{stem}_term", *own[term_axis:])
            if model.formulas[stem].subject:
                coords["subject"] = encoding.subjects
                dims[f"{stem}_sd"], dims[f"{stem}_z"] = own, ("subject", *own)

        for stem in model.chain_stems:
            add(stem, _CHAIN_DIMS[stem], len(_CHAIN_DIMS[stem]) - 1)
        for channel, profile in zip(model.channels, encoding.profiles, strict=True):
            axis = channel.name("symbol" if channel.family.is_symbolic else "column")
            for argument, kind in channel.family.arguments.items():
                extra = (axis, f"{axis}_bis")[: kind.n_axes]
                coords |= dict.fromkeys(extra, profile.symbols)
                add(channel.name(argument), ("state", *extra), 1)
        return Layout(dims, coords)

    @cached_property
    def allowed(self) -> dict[str, np.ndarray]:
        """With a formula, zeros in ``fixed`` under the plain name still rule things out."""
        layout, allowed = Layout(_CHAIN_DIMS, self.layout.coords), {}
        for name in _CHAIN_DIMS.keys() & self.encoding.designs.keys():
            held = layout.array(name, self.model.held.get(name, np.nan))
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
        model, built = self.model, dict(self._like.parameters if self._like else {})
        for stem in () if self._like else model.chain_stems:
            built |= self._chain(stem)
        for channel, profile in zip(model.channels, self.encoding.profiles, strict=True):
            if not (self._like and channel.family.is_symbolic):
                built |= self._channel(channel, profile)
        return built

    def _chosen(self, name: str) -> tuple[str, priors.Prior, np.ndarray]:
        choices = Choices(self.model.priors, self.model.held, self.layout)
        return name, choices.prior(name), choices.held(name)

    def _chain(self, stem: str) -> dict[str, Parameter]:
        if stem not in self.encoding.designs:
            return {stem: Simplex.build(*self._chosen(stem))}
        design, allowed, n_states, reference = (
            self.encoding.designs[stem],
            self.allowed[stem],
            self.model.n_states,
            None,
        )
        if stem == "transition":
            require_room(
                "States^3 x terms^2",
                n_states**3 * len(design.terms) ** 2,
                MAX_TRANSITION_CELLS,
                SMALLER,
            )
            # Staying is each row's reference, so that relabelling the states changes no prior.
            reference = np.eye(n_states, dtype=bool)[
                np.where(allowed.diagonal(), np.arange(n_states), allowed.argmax(1))
            ]
        coefficients = Coefficients.build(
            *self._chosen(f"{stem}_coef"), design, allowed=allowed, reference=reference
        )
        return {f"{stem}_coef": coefficients} | self._effects(
            stem, 1.0, allowed if reference is None else allowed & ~reference
        )

    def _channel(self, channel: Channel, profile: Profile) -> dict[str, Parameter]:
        built: dict[str, Parameter] = {}
        for argument, kind in channel.family.arguments.items():
            stem, chosen, typical = (
                channel.name(argument),
                self._chosen(channel.names[argument]),
                profile.typical.get(argument),
            )
            if argument not in channel.regressed or kind.link is None:
                built[stem] = kind.build(*chosen, profile, typical)
            elif kind is arguments.SIMPLEX:
                allowed = np.ones((self.model.n_states, len(profile.symbols)), bool)
                built[chosen[0]] = Coefficients.build(
                    *chosen, self.encoding.designs[stem], allowed=allowed
                )
            elif kind is arguments.ANGLE:
                built[chosen[0]] = AngleSlopes.on_circle(
                    *chosen, self.encoding.designs[stem], profile.center, profile.middle
                )
                built |= self._effects(stem, 1.0, np.True_)
            else:
                unit = profile.spread if kind.in_data_units else 1.0
                built[chosen[0]] = Slopes.build(
                    *chosen, self.encoding.designs[stem], kind.link(typical), unit
                )
                built |= self._effects(stem, unit, np.True_)
        return built

    def _effects(self, stem: str, unit: Any, varies: Any) -> dict[str, Parameter]:
        """Random intercepts are ``sd * z``, with ``z`` standard normal under every prior."""
        if not self.model.formulas[stem].subject:
            return {}
        name, prior, held = self._chosen(f"{stem}_sd")
        weak = priors.ShiftedGamma(np.float64(0), np.float64(unit / 2))
        sd = Elementwise.build(
            name,
            prior,
            np.where(varies, held, 0),
            weak,
            spread=unit / 2,
            domain=(-1e-300, np.inf),
            floor=0,
        )
        absent = np.broadcast_to(np.where(sd.fixed == 0, 0, np.nan), self.layout.shape(f"{stem}_z"))
        return {
            name: sd,
            f"{stem}_z": Elementwise.build(
                name, "weak", absent.copy(), priors.normal(np.float64(0), np.float64(1))
            ),
        }
