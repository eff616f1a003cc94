"""A linear predictor: its terms, its parameters, and its value at rows of covariates."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Elementwise, Parameter, Values, priors
from ppl_models.core.parameters.shared import unshared
from ppl_models.core.parameters.smoothness import unpenalised
from ppl_models.regression import subjects
from ppl_models.regression.coefficients import RegressionCoefficients
from ppl_models.regression.formulas import INTERCEPT, Design
from ppl_models.regression.smooths import smoothness
from ppl_models.regression.terms import RandomTerms

type Dims = dict[str, tuple[str, ...]]
type Coords = dict[str, tuple[Hashable, ...]]


class DesignRows(NamedTuple):
    """Rows of a standardised design matrix, and with random effects each row's subject.

    The code after the last subject's stands for a typical subject, whose effects are zero.
    """

    terms: Float[Numbers, "row term"]
    subject: Int[Numbers, " row"] | None = None

    def take(self, chosen: Numbers) -> "DesignRows":
        return jax.tree.map(lambda part: part[chosen], self)


@dataclass(frozen=True)
class Predictor:
    """``terms @ coef``, plus each subject's own intercept and slopes if the formula has them.

    It predicts an array with the axes ``dims``, and its coefficients have a further axis for the
    terms at ``term_axis``. All its parameters' names begin with ``prefix``. A smooth's basis
    functions are among the terms, and their coefficients are Normal(0, `smooth_sd`). A subject's
    effects are their sds times standard normals. If the predictor ``is_relative``, only differences
    along its last axis matter, and the entries along that axis have their sds in common.
    """

    prefix: str
    dims: tuple[str, ...]
    term_axis: int
    random: RandomTerms
    is_relative: bool = False

    @property
    def coef(self) -> str:
        return f"{self.prefix}_coef"

    @property
    def smooth_sd(self) -> str:
        return f"{self.prefix}_smooth_sd"

    @property
    def sd(self) -> str:
        return f"{self.prefix}_sd"

    @property
    def z(self) -> str:
        return f"{self.prefix}_z"

    @property
    def slope_sd(self) -> str:
        return f"{self.prefix}_slope_sd"

    @property
    def slope_z(self) -> str:
        return f"{self.prefix}_slope_z"

    @property
    def corr(self) -> str:
        return f"{self.prefix}_corr"

    @property
    def term_dim(self) -> str:
        return f"{self.prefix}_term"

    @property
    def has_effects(self) -> bool:
        """Whether subjects have effects of their own."""
        return bool(self.effect_names)

    @property
    def effect_names(self) -> list[str]:
        """The parameters that hold the subjects' standard normals."""
        return [self.z] * self.random.intercept + [self.slope_z] * bool(self.random.slopes)

    def parameter_dims(self) -> Dims:
        """The axes of each parameter."""
        own, axis, random = self.dims, self.term_axis, self.random
        spread, slope = own[:-1] if self.is_relative else own, f"{self.prefix}_slope"
        dims = {self.coef: (*own[:axis], self.term_dim, *own[axis:])}
        if random.smooths:
            dims[self.smooth_sd] = (*spread, f"{self.prefix}_smooth")
        if random.intercept:
            dims |= {self.sd: spread, self.z: ("subject", *own)}
        if random.slopes:
            dims |= {self.slope_sd: (*spread, slope), self.slope_z: ("subject", *own, slope)}
        if random.correlated:
            dims[self.corr] = (*spread, f"{self.prefix}_pair")
        return dims

    def _slope_columns(self, design: Design) -> Int[np.ndarray, " slope"]:
        return np.flatnonzero([name in self.random.slopes for name in design.sources])

    def coords(self, design: Design, subject_labels: tuple[Hashable, ...]) -> Coords:
        """The labels along the axes of its terms, smooths, subjects and random slopes."""
        slopes = tuple(design.terms[i] for i in self._slope_columns(design))
        coords: Coords = {
            self.term_dim: design.terms,
            "subject": subject_labels,
            f"{self.prefix}_smooth": design.smooths,
            f"{self.prefix}_slope": slopes,
            f"{self.prefix}_pair": subjects.pair_labels(
                (INTERCEPT,) * self.random.intercept + slopes
            ),
        }
        used = {dim for dims in self.parameter_dims().values() for dim in dims}
        return {dim: labels for dim, labels in coords.items() if dim in used}

    def weak_priors(self) -> dict[str, str]:
        """Each parameter's default prior, in words."""
        words = {
            self.coef: "Normal(0, 2.5) per sd of each covariate",
            self.smooth_sd: "Exponential, with mean 1 or the sd of the data",
            self.sd: "Gamma(2), with mean 1 or the sd of the data",
            self.z: "Normal(0, 1)",
            self.slope_sd: "Gamma(2), with mean 1/2 or half the sd of the data per sd of the term",
            self.slope_z: "Normal(0, 1)",
            self.corr: "LKJ(2)",
        }
        return {name: words[name] for name in self.parameter_dims()}

    def smooth_parameters(
        self, choices: Choices, design: Design, coefficients: Parameter, unit: Numbers
    ) -> dict[str, Parameter]:
        """The sds of any smooths in ``coefficients``. ``unit`` is the size of the predictions."""
        if not self.random.smooths:
            return {}
        name, axis = self.smooth_sd, self.term_axis
        return {name: smoothness(name, choices, unit, design, self.coef, coefficients, axis)}

    def effect_parameters(
        self, choices: Choices, design: Design, unit: Numbers, varies: Bool[Numbers, "..."] = True
    ) -> dict[str, Parameter]:
        """The parameters of any subjects' effects, for the entries that ``varies`` marks.

        ``unit`` is the size of the predictions. The standard normals are so under every prior.
        """
        built: dict[str, Parameter] = {}
        if self.random.intercept:
            built |= self._effects(self.sd, self.z, choices, unit, np.asarray(varies))
        if self.random.slopes:
            built |= self._slopes(choices, design, unit, np.asarray(varies))
        if self.random.correlated:
            sds = [built[self.sd].fixed[..., None]] if self.random.intercept else []
            is_used = np.concatenate([*sds, built[self.slope_sd].fixed], -1) != 0
            built[self.corr] = subjects.correlations(self.corr, choices, is_used)
        return built

    def _effects(
        self, sd_name: str, z_name: str, choices: Choices, mean: Numbers, varies: np.ndarray
    ) -> dict[str, Parameter]:
        """Sds whose weak prior has this ``mean``, and the standard normals that they multiply."""
        sd = Elementwise.build(
            sd_name,
            choices.prior(sd_name),
            np.where(
                varies.any() if self.is_relative else varies, choices.fixed_entries(sd_name), 0
            ),
            priors.ShiftedGamma(np.float64(0), np.asarray(mean / 2, float)),
            spread=mean / 2,
            domain=(-1e-300, np.inf),
            floor=0,
        )
        is_used = varies & (self._by_entry(sd.fixed, -1 - (z_name == self.slope_z)) != 0)
        fixed = np.full(choices.layout.shape(z_name), np.where(is_used, np.nan, 0))
        standard = priors.normal(np.float64(0), np.float64(1))
        return {sd_name: sd, z_name: Elementwise.build(z_name, "weak", fixed, standard)}

    def _slopes(
        self, choices: Choices, design: Design, unit: Numbers, varies: np.ndarray
    ) -> dict[str, Parameter]:
        """Random slopes: of centred covariates beside a random intercept, and else of raw ones."""
        columns = self._slope_columns(design)
        is_contrast = any("[T." in design.terms[i] for i in columns)
        if not len(columns) or (is_contrast and not self.random.intercept):
            raise DataError(
                f"In {self.prefix!r}, a factor can vary by subject only if it has several levels, "
                "and with the intercept: write (factor | subject)."
            )
        scale, shift = design.scale[columns], design.center[columns] * (not self.random.intercept)
        mean = np.asarray(unit)[..., None] / np.hypot(scale, shift) / 2
        built = self._effects(self.slope_sd, self.slope_z, choices, mean, varies[..., None])
        sds = subjects.SlopeSds(
            **vars(built[self.slope_sd]), columns=columns, scale=scale, shift=shift
        )
        return built | {self.slope_sd: sds}

    def _by_entry(self, spread: Numbers, axis: int) -> Numbers:
        """Sds or correlations, with the axis that `is_relative` drops put back at ``axis``."""
        return namespace(spread).expand_dims(spread, axis) if self.is_relative else spread

    def constant(self, design: Design, value: Float[np.ndarray, "*dims"]) -> np.ndarray:
        """The coefficients that predict ``value`` for every row, with the intercept alone."""
        return np.moveaxis(value[..., None] * np.equal(design.terms, INTERCEPT), -1, self.term_axis)

    def parameter(self, parameters: Mapping[str, Parameter]) -> RegressionCoefficients:
        """The parameter of its coefficients, without any smooth's penalty."""
        coefficients = unpenalised(parameters[self.coef])
        assert isinstance(coefficients, RegressionCoefficients)
        return coefficients

    def standardised(self, values: Values, parameters: Mapping[str, Parameter]) -> Array:
        """The coefficients of the standardised design matrix."""
        return self.parameter(parameters).standardised(values[self.coef])

    def effects(self, values: Values) -> tuple[Numbers | None, Numbers | None]:
        """The subjects' intercepts ``[subject, *dims]`` and slopes ``[subject, *dims, slope]``."""
        random, intercepts, slopes = self.random, None, None
        if random.intercept:
            intercepts = self._by_entry(values[self.sd], -1) * values[self.z]
        if random.slopes:
            z = values[self.slope_z]
            if random.correlated:
                each = [values[self.z]] if random.intercept else []
                each += [z[..., i] for i in range(z.shape[-1])]
                mixed = subjects.correlated(each, self._by_entry(values[self.corr], -2))
                z = namespace(*mixed).stack(mixed[random.intercept :], -1)
            slopes = self._by_entry(values[self.slope_sd], -2) * z
        return intercepts, slopes

    def slope_sds(self, parameters: Mapping[str, Parameter]) -> subjects.SlopeSds:
        """The parameter of the random slopes' sds, for one label if they are shared."""
        sds = unshared(parameters[self.slope_sd])
        assert isinstance(sds, subjects.SlopeSds)
        return sds

    def offsets(
        self, values: Values, parameters: Mapping[str, Parameter], rows: DesignRows
    ) -> Float[Array, "row *dims"]:
        """What its subject's effects add to each row."""

        def by_row(effects: Numbers) -> Array:
            return jnp.concatenate([effects, jnp.zeros_like(effects[:1])])[rows.subject]

        intercepts, slopes = self.effects(values)
        if slopes is None:
            return by_row(intercepts)
        covariates = self.slope_sds(parameters).covariates(rows.terms)
        offsets = (by_row(slopes) * covariates[:, *[None] * len(self.dims)]).sum(-1)
        return offsets if intercepts is None else offsets + by_row(intercepts)

    def predict(
        self, values: Values, parameters: Mapping[str, Parameter], rows: DesignRows
    ) -> Float[Array, "row *dims"]:
        """The linear predictor at each row, with its subject's effects."""
        coefficients = self.standardised(values, parameters)
        predicted = jnp.tensordot(rows.terms, coefficients, (1, self.term_axis))
        return predicted + self.offsets(values, parameters, rows) if self.has_effects else predicted
