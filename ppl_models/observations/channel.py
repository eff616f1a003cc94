"""A channel: some observed columns, their family, and its arguments under each label."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jaxtyping import Float, Int
from numpyro import handlers

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.names import unused
from ppl_models.core.parameters import Parameter, Values, conditioned
from ppl_models.observations import arguments as kinds
from ppl_models.observations.arguments import Profile
from ppl_models.observations.autoregressive import PAST, PAST_TERMS, Autoregressive
from ppl_models.observations.categorical import Categorical
from ppl_models.observations.components import WEIGHTS
from ppl_models.observations.emission import FamilyName, SharedName, Variant, varied
from ppl_models.observations.family import Family, Observations
from ppl_models.observations.lagged_squares import LaggedSquares
from ppl_models.observations.normal import LeastSquares, Normal
from ppl_models.observations.rounding import Rounded, limited
from ppl_models.regression.directions import AngleSlopes
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Coords, DesignRows, Dims, Predictor
from ppl_models.regression.shared import SharedTerms
from ppl_models.regression.slopes import Slopes
from ppl_models.regression.terms import RandomTerms

# The names of a program's other sites and plates.
_OWN_SITES = ("", "state", "component", "known", "sequence", "row", "time")
# The arguments whose formulas are multinomial logits.
LOGITS = (kinds.SIMPLEX, WEIGHTS)

type Parameters = Mapping[str, Parameter]


class ChannelRows(NamedTuple):
    """Rows of a channel's observations, with all else that their density depends on.

    Attributes
    ----------
    given, designs
        By argument: its values where the data supplies them, or its formula's design matrix.
    feedback
        By argument, which of the recent observations each term of its formula is a lag of.
    partial
        Not None if some row has only some of its columns.
    least_sd
        For a rounded column, the sd of the normal whose peak caps the density; or None.
    """

    y: Float[Numbers, "row column"]
    given: dict[str, Float[Numbers, " row"]]
    designs: dict[str, Float[Numbers, "row term"]]
    subject: Int[Numbers, " row"]
    feedback: dict[str, Float[Numbers, "term lag column"]]
    partial: np.ndarray | None
    least_sd: Float[Numbers, "*#row"] | None = None

    def take(self, chosen: Numbers) -> "ChannelRows":
        y, given, designs, subject = jax.tree.map(lambda part: part[chosen], self[:4])
        return self._replace(y=y, given=given, designs=designs, subject=subject)


class Channel(NamedTuple):
    """Columns that are observed together, independently of other channels given the label.

    Attributes
    ----------
    offset
        The position of its first column among all the observed columns.
    label_dim
        What the labels are called, such as ``"state"``.
    regressed, random
        The arguments that have formulas, and each formula's smooths and subjects' effects.
    underscores
        Added to the columns' names in its parameters' names, to avoid another channel's.
    shared, variant
        As in `Emission`.
    """

    columns: tuple[Hashable, ...]
    offset: int
    family_name: FamilyName
    label_dim: str
    regressed: tuple[str, ...] = ()
    random: tuple[RandomTerms, ...] = ()
    underscores: str = ""
    shared: tuple[SharedName, ...] = ()
    variant: Variant = Variant()

    @property
    def family(self) -> Family:
        return varied(self.family_name, self.variant)  # type: ignore[arg-type]  # a class is hashable

    @property
    def span(self) -> slice:
        """Its place among all the observed columns."""
        return slice(self.offset, self.offset + len(self.columns))

    @property
    def has_closed_form(self) -> bool:
        """Whether its M-step needs only sufficient statistics."""
        family = self.family
        if isinstance(family, Autoregressive):
            is_linear = set(self.regressed) <= {"loc"} and not self.with_effects
            return isinstance(family.base, Normal) and is_linear
        is_least_squares = isinstance(family, Normal) and self.regressed == ("loc",)
        return is_least_squares or (family.has_closed_form and not self.regressed)

    @property
    def is_fused(self) -> bool:
        """Whether it is a plain normal or categorical, which a kernel can evaluate itself."""
        return isinstance(self.family, Normal | Categorical) and not self.regressed

    def name(self, suffix: str) -> str:
        """The name of one of its parameters or axes, such as ``y_loc`` for ``"loc"``."""
        return f"{'_'.join(map(str, self.columns))}{self.underscores}_{suffix}"

    def apart_from(self, others: Iterable["Channel"]) -> "Channel":
        """This channel, with underscores added until it shares no name with the ``others``.

        Columns 1 and "1" would share names, and so would "a_b" and the pair ("a", "b").
        """
        taken, channel = {name for other in others for name in other._own_names}, self
        while taken & channel._own_names:
            channel = channel._replace(underscores=f"{channel.underscores}_")
        return channel

    @property
    def _own_names(self) -> set[str]:
        """The names of its arguments, and of the axis of its symbols or columns."""
        family = self.family
        axes = [axis for argument in family.arguments for axis in family.axes(argument)]
        return set(map(self.name, (*family.arguments, *family.given, *axes)))

    def _dims(self, argument: str) -> tuple[str, ...]:
        family = self.family
        own = tuple(map(self.name, family.axes(argument)))
        return own if family.arguments[argument].is_common else (self.label_dim, *own)

    @property
    def predictors(self) -> dict[str, Predictor]:
        """The predictor of each regressed argument."""
        return {
            argument: Predictor(
                self.name(argument),
                self._dims(argument),
                1,
                random,
                is_relative=self.family.arguments[argument] in LOGITS,
            )
            for argument, random in zip(self.regressed, self.random, strict=True)
        }

    @property
    def with_effects(self) -> list[str]:
        """The arguments in which subjects have effects of their own."""
        return [argument for argument, each in self.predictors.items() if each.has_effects]

    @property
    def names(self) -> dict[str, str]:
        """The parameter behind each argument: the argument itself, or its coefficients."""
        plain = {argument: self.name(argument) for argument in self.family.arguments}
        return plain | {argument: each.coef for argument, each in self.predictors.items()}

    def pick[Value](self, everything: Mapping[str, Value]) -> dict[str, Value]:
        """This channel's entries of a mapping keyed by parameter, keyed by argument instead."""
        return {argument: everything[name] for argument, name in self.names.items()}

    def named(self, values: Values) -> Values:
        """The inverse of `pick`."""
        return {self.names[argument]: value for argument, value in values.items()}

    def parameter_dims(self) -> Dims:
        """The axes of each parameter."""
        dims, predictors = dict[str, tuple[str, ...]](), self.predictors
        for argument in self.family.arguments:
            plain = {self.name(argument): self._dims(argument)}
            dims |= predictors[argument].parameter_dims() if argument in predictors else plain
        return dims

    def coords(self, profile: Profile) -> Coords:
        """The labels along the axes of its symbols or columns."""
        family = self.family
        axes = (axis for argument in family.arguments for axis in family.axes(argument))
        return {self.name(axis): family.labels(axis, profile) for axis in axes}

    def weak_priors(self) -> dict[str, str]:
        """Each parameter's default prior, in words."""
        words, predictors = dict[str, str](), self.predictors
        for argument, kind in self.family.arguments.items():
            plain = {self.name(argument): kind.weak}
            words |= predictors[argument].weak_priors() if argument in predictors else plain
        return words

    def start(
        self,
        y: Observations,
        rows: ChannelRows | None,
        weights: Float[np.ndarray, "row label"],
        profile: Profile,
        parameters: Parameters,
        designs: Mapping[str, Design],
        rng: np.random.Generator,
    ) -> Values:
        """Rough values for labels that have these weights on the rows."""
        family, given = self.family, rows.given if rows else {}
        values = family.guess(y, weights, given, profile, rng)
        for argument, predictor in self.predictors.items():
            kind, coefficients = family.arguments[argument], predictor.parameter(parameters)
            assert rows is not None and kind.link is not None
            if isinstance(coefficients, SharedTerms):
                coefficients = coefficients.separate
            if isinstance(coefficients, AngleSlopes):
                values[argument] = values[argument][:, None] * coefficients.is_baseline
            elif (
                isinstance(coefficients, Slopes)
                and kind.in_data_units
                and self.variant.components == 1
            ):
                points = family.points(y, given)
                values[argument] = coefficients.least_squares(
                    rows.designs[argument], points, weights
                )
            else:
                predicted = kind.link(values[argument])
                values[argument] = predictor.constant(designs[predictor.prefix], predicted)
        return self.named(values)

    def arguments(self, values: Values, parameters: Parameters, rows: ChannelRows | None) -> Values:
        """The distribution's arguments as ``[row or 1, label, ...]``."""
        arguments = {
            name: value[None, None] if self.family.arguments[name].is_common else value[None]
            for name, value in self.pick(values).items()
        }
        if rows is None:
            return arguments
        for argument, predictor in self.predictors.items():
            inverse_link = self.family.arguments[argument].inverse_link
            assert inverse_link is not None
            covariates = DesignRows(rows.designs[argument], rows.subject)
            arguments[argument] = inverse_link(predictor.predict(values, parameters, covariates))
        return arguments | {name: value[:, None] for name, value in rows.given.items()}

    def arguments_given_past(
        self, values: Values, parameters: Parameters, rows: ChannelRows | None
    ) -> Values:
        """`arguments`; or for an autoregression, those of each history of labels."""
        family, arguments = self.family, self.arguments(values, parameters, rows)
        if not isinstance(family, Autoregressive):
            return arguments
        assert rows is not None
        locs = [arguments["loc"]] * family.order
        if PAST_TERMS in rows.given:
            designs = jnp.split(rows.given[PAST_TERMS], family.order, -1)
            earlier = (rows._replace(designs=rows.designs | {"loc": terms}) for terms in designs)
            locs = [self.arguments(values, parameters, own)["loc"] for own in earlier]
        return family.given_past(arguments, locs, rows.given[PAST])

    def arguments_under(
        self,
        label: Int[Array, "*batch #row"],
        values: Values,
        parameters: Parameters,
        rows: ChannelRows | None,
    ) -> Values:
        """The arguments of one given label, or history of them, for each row."""
        return {
            name: jnp.asarray(value)[jnp.arange(len(value)), label % value.shape[1]]
            for name, value in self.arguments_given_past(values, parameters, rows).items()
        }

    def log_density(
        self, values: Values, parameters: Parameters, rows: ChannelRows
    ) -> Float[Array, "row label"]:
        """Each row's log density under each label, and zero where the channel is missing."""
        arguments = self.arguments_given_past(values, parameters, rows)
        found = self.family.log_density(arguments, rows.y, partly_missing=rows.partial is not None)
        least_sd = self._least_sd(rows)
        if least_sd is None:
            return found
        return jnp.where(jnp.isnan(rows.y), 0, limited(found, least_sd[..., None]))

    def _least_sd(self, rows: ChannelRows) -> Numbers | None:
        """The sd that caps the density, or None. A closed form has a floor on its scale instead."""
        if rows.least_sd is None or self.has_closed_form:
            return None
        # A mass at zero is a probability, and needs no limit.
        is_mass = self.family.has_zero_mass and rows.y[..., 0] == 0
        return jnp.where(is_mass, 1e-30, rows.least_sd)

    def statistics(
        self,
        values: Values,
        parameters: Parameters,
        rows: ChannelRows,
        weights: Float[Array, "row label"],
    ) -> Tree:
        """The E-step's sums, which add up over parts of the rows. Only if it `has_closed_form`."""
        if self.variant.ar:
            residuals = rows.y - self.arguments_given_past(values, parameters, rows)["loc"]
            own = self.pick(values), self.pick(parameters)
            return LaggedSquares.of(*own, rows.designs.get("loc"), rows.given, residuals, weights)
        if self.regressed:
            residuals = rows.y - self.arguments(values, parameters, rows)["loc"]
            return LeastSquares.of(rows.designs["loc"], residuals, weights)
        is_partial = rows.partial is not None
        return self.family.statistics(self.pick(values), rows.y, weights, partly_missing=is_partial)

    def maximum(
        self, values: Values, statistics: Tree, parameters: Parameters, newton_steps: Array
    ) -> Values:
        """The M-step from the `statistics` at ``values``."""
        own, chosen = self.pick(values), self.pick(conditioned(parameters, values))
        if isinstance(statistics, LeastSquares | LaggedSquares):
            return self.named(statistics.maximum(own, chosen, newton_steps))
        return self.named(self.family.maximum(own, statistics, chosen, newton_steps))

    def observe(
        self, label: Array, values: Values, parameters: Parameters, rows: ChannelRows
    ) -> None:
        """Observe the rows under a given or enumerated label, as a site named for the columns."""
        arguments = self.arguments_under(label, values, parameters, rows)
        distribution, value = self.family.given_missing(arguments, rows.y)
        if (least_sd := self._least_sd(rows)) is not None:
            distribution = Rounded(distribution, least_sd)
        site = unused(self.name("")[:-1], {*parameters, *_OWN_SITES})
        # A vector family already gives a missing row probability 1.
        with handlers.mask(mask=self.family.is_vector or ~jnp.isnan(rows.y[..., 0])):
            numpyro.sample(site, distribution, obs=value)

    def fed_back(
        self, rows: ChannelRows, parameters: Parameters, recent: Float[Array, "lag column row"]
    ) -> ChannelRows:
        """``rows`` with each lag of an observed column taken from ``recent``, not from the data."""
        designs = dict(rows.designs)
        for argument, picks in rows.feedback.items():
            coefficients = self.predictors[argument].parameter(parameters)
            lagged = jnp.einsum("plc,lcr->rp", picks, jnp.nan_to_num(recent))
            lagged = (lagged - coefficients.center[:, 0]) / coefficients.scale[:, 0]
            designs[argument] = jnp.where(picks.any((1, 2)), lagged, designs[argument])
        past = {PAST: recent[: self.variant.ar, self.offset].T} if self.variant.ar else {}
        return rows._replace(designs=designs, given=rows.given | past)
