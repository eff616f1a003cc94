"""What a user says of a model's emissions, and the channels and formulas that follow from it."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Protocol

from numpy.typing import ArrayLike

from ppl_models.core.errors import DataError, listed, require_count
from ppl_models.core.frozen import Fields, Frozen
from ppl_models.core.parameters import Layout
from ppl_models.core.parameters.priors import Prior
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel
from ppl_models.observations.components import COMPONENT
from ppl_models.observations.emission import Emission, FamilyName
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Dims, Predictor
from ppl_models.regression.terms import Formula, parse

type Emissions = Mapping[Hashable, Emission | FamilyName] | Emission | FamilyName


class ModelPart(Protocol):
    """A part of a model that has parameters, such as a channel or the labels' probabilities."""

    def parameter_dims(self) -> Dims: ...

    def weak_priors(self) -> dict[str, str]: ...


class ChannelSpecification(Frozen):
    """The base of a model that takes ``emissions``. ``label_dim`` is what it calls its labels."""

    emissions: Emissions
    priors: str | Mapping[str, Prior]
    fixed: Mapping[str, ArrayLike]
    label_dim: ClassVar[str]

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        emissions = given["emissions"]
        by_column = dict(emissions) if isinstance(emissions, Mapping) else {"y": emissions}
        return super()._converted(given) | {"emissions": by_column}

    def _check_emissions(self) -> None:
        if not self.emissions:
            raise DataError(
                "emissions must map at least one column to a family, as in {'y': 'normal'}."
            )
        if len(set(self.observed_columns)) < len(self.observed_columns):
            raise DataError(
                "A column can be in one channel only, but these are "
                f"{listed(self.observed_columns)}."
            )
        if len({formula.subject for formula in self.formulas.values()} - {None}) > 1:
            raise DataError("All random effects must be for the same column.")

    @cached_property
    def _emission_of(self) -> dict[Channel, Emission]:
        assert isinstance(self.emissions, Mapping)
        emissions, offset = dict[Channel, Emission](), 0
        for key, given in self.emissions.items():
            emission = given if isinstance(given, Emission) else Emission(given)
            family, names = emission.resolved, key if isinstance(key, tuple) else (key,)
            if family.is_vector != (len(names) > 1):
                need = "a tuple of several columns" if family.is_vector else "one column"
                raise DataError(f"{emission!r} needs {need}, not {key!r}.")
            regressed = tuple(name for name in family.arguments if name in emission.settings)
            random = tuple(parse(emission.settings[name]).random for name in regressed)
            channel = Channel(
                names,
                offset,
                emission.family,
                self.label_dim,
                regressed,
                random,
                shared=emission.shared,
                variant=emission.variant,
            )
            emissions[channel.apart_from(emissions)] = emission
            offset += len(names)
        return emissions

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        """The channels, in the order of ``emissions``."""
        return tuple(self._emission_of)

    @property
    def component_dims(self) -> list[str]:
        """The axes of the components within each label, for the channels that have them."""
        return [c.name(COMPONENT) for c in self.channels if c.variant.components > 1]

    def given(self, channel: Channel) -> dict[str, int | str]:
        """The number, or the column, behind each argument that is not estimated."""
        given = {}
        for name in channel.family.given:
            source = self._emission_of[channel].settings.get(
                name, self.fixed.get(channel.name(name))
            )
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
    def emission_formulas(self) -> dict[str, Formula]:
        """The emissions' formulas, by ``<column>_<argument>``."""
        return {
            channel.name(name): parse(emission.settings[name])
            for channel, emission in self._emission_of.items()
            for name in channel.regressed
        }

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        """`emission_formulas`, to which a model adds those of its labels' probabilities."""
        return self.emission_formulas

    @property
    def parts(self) -> Sequence[ModelPart]:
        """The parts of the model that have parameters."""
        raise NotImplementedError

    @cached_property
    def predictors(self) -> list[Predictor]:
        """The linear predictor of each formula."""
        raise NotImplementedError

    def weak_priors(self) -> dict[str, str]:
        """Each parameter's default prior, in words."""
        return {name: text for part in self.parts for name, text in part.weak_priors().items()}

    @property
    def _population_parameters(self) -> list[str]:
        """The names of all the parameters but subjects' effects, whose prior cannot be chosen."""
        effects = {name for predictor in self.predictors for name in predictor.effect_names}
        return [name for name in self.weak_priors() if name not in effects]

    @property
    def _given_arguments(self) -> list[str]:
        """The names by which ``fixed`` can supply the arguments that are never estimated."""
        return [c.name(name) for c in self.channels for name in c.family.given]

    def layout_for(
        self,
        labels: Mapping[str, tuple[Hashable, ...]],
        profiles: Sequence[Profile],
        designs: Mapping[str, Design],
        subjects: tuple[Hashable, ...],
    ) -> Layout:
        """Return the parameters' axes. ``labels`` has the names along each axis of labels."""
        coords = dict(labels)
        for channel, profile in zip(self.channels, profiles, strict=True):
            coords |= channel.coords(profile)
        for predictor in self.predictors:
            coords |= predictor.coords(designs[predictor.prefix], subjects)
        dims = {name: axes for part in self.parts for name, axes in part.parameter_dims().items()}
        return Layout(dims, coords)

    @property
    def subject(self) -> str | None:
        """The column that random effects are for, if there are any."""
        return next(
            (formula.subject for formula in self.formulas.values() if formula.subject), None
        )

    @cached_property
    def observed_columns(self) -> list[Hashable]:
        """The columns of all the channels, in order."""
        return [name for channel in self.channels for name in channel.columns]

    @cached_property
    def modelled_columns(self) -> list[Hashable]:
        """The observed columns, the covariates, and the columns that give arguments."""
        covariates = (name for formula in self.formulas.values() for name in formula.columns)
        given = (
            source
            for c in self.channels
            for source in self.given(c).values()
            if isinstance(source, str)
        )
        return list(dict.fromkeys([*self.observed_columns, *covariates, *given]))
