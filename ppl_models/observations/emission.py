"""How a user names an emission family, and gives it formulas and options."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.observations import arguments as kind
from ppl_models.observations.autoregressive import Autoregressive, can_autoregress
from ppl_models.observations.components import MAX_COMPONENTS, WithComponents
from ppl_models.observations.custom import family_of
from ppl_models.observations.family import Family
from ppl_models.observations.multivariate_normal.structures import CovarianceCode, require_columns
from ppl_models.observations.table import FAMILIES, GAMMA_BY_MOMENTS
from ppl_models.observations.zero_inflated import ZeroInflated

# How a user names a family: from the table, or by its NumPyro class.
type FamilyName = str | type[dist.Distribution]
# An argument, a term of any formula, or an argument and a term of its own formula.
type SharedName = str | tuple[str, str]


class Variant(NamedTuple):
    """What an `Emission` changes about its family. ``by_moments`` is a gamma's mean and sd."""

    by_moments: bool = False
    components: int = 1
    zero_inflated: bool = False
    ar: int = 0
    covariance: str = "full"


@dataclass(frozen=True)
class _EmissionFields:
    family: FamilyName
    settings: dict[str, Any]
    shared: tuple[SharedName, ...]
    zero_inflated: bool
    components: int
    ar: int
    covariance: str


@storable("emission")
@dataclass(frozen=True, init=False)
class Emission(_EmissionFields):
    """An emission family with formulas for its arguments, or with arguments that the data gives.

    Parameters
    ----------
    family : str or a NumPyro distribution class
        A class needs scalar values and arguments; it needs no M-step.
    shared : list, optional
        Arguments, or terms of their formulas, that all labels have in common, as in ``["scale",
        "lag(y)"]``. A pair such as ``("loc", "x")`` shares a term in one formula only. The
        parameters keep their shapes, with equal entries under every label.
    zero_inflated : bool, optional
        Add a mass at zero, ``gate``, to a family of counts or of positive numbers.
    components : int, optional
        Give each label a mixture of so many members of the family, with their ``weights``.
    ar : int, optional
        In a hidden Markov model, the order of Hamilton's autoregression in deviations from each
        row's own state mean. Its coefficients are the argument ``ar``, which can be ``shared``.
    covariance : str, optional
        For a multivariate family, the structure of the labels' matrices: a name or a code of
        `GaussianMixture`'s, such as ``"diagonal"`` or ``"VVE"``. The parameter keeps its shape.
    **settings
        For an estimated argument, a formula. It predicts the argument itself, its logarithm if it
        is positive, or its logit if it is a probability. It may hold ``lag(column)`` and ``(1 |
        subject)``. For ``total_count``, a number or the name of a column. A gamma takes
        ``mean`` and ``sd`` in place of ``concentration`` and ``rate``.

    Examples
    --------
    >>> import numpyro.distributions as dist, ppl_models as ppl
    >>> emissions = {
    ...     "growth": ppl.Emission("normal", loc="lag(growth) + rate"),
    ...     "hits": ppl.Emission("binomial", total_count="tries"),
    ...     "error": dist.Laplace,
    ... }
    >>> list(ppl.HMM(2, emissions).weak_priors())[2:]
    ['growth_loc_coef', 'growth_scale', 'hits_probs', 'error_loc', 'error_scale']
    """

    def __init__(
        self,
        family: FamilyName,
        settings: Mapping[str, Any] | None = None,
        *,
        shared: str | Iterable[SharedName] = (),
        zero_inflated: bool = False,
        components: int = 1,
        ar: int = 0,
        covariance: str = "full",
        **more: Any,
    ) -> None:
        require_known("choice of zero_inflated", zero_inflated, (False, True))
        require_count("components", components)
        if ar != 0:
            require_count("ar", ar)
        CovarianceCode.named(covariance)
        options = _shared_names(shared), bool(zero_inflated), int(components), int(ar), covariance
        super().__init__(family, dict(settings or {}) | more, *options)
        resolved = self.resolved
        if self.variant.by_moments and {"concentration", "rate"} & self.settings.keys():
            raise DataError("A gamma takes mean and sd, or concentration and rate, but not both.")
        for name in self.settings.keys() & resolved.arguments.keys() if components > 1 else ():
            if resolved.arguments[name].n_axes or resolved.arguments[name] is kind.ANGLE:
                raise DataError(
                    f"With components=, {name!r} takes no formula. Only single numbers that are "
                    "not angles do, and the weights."
                )
        for name in self.settings:
            require_known(
                "argument",
                name,
                [*resolved.given, *(name for name, k in resolved.arguments.items() if k.link)],
            )
        # Only the data says which terms a formula has.
        regressed = [name for name in resolved.arguments if name in self.settings]
        for each in self.shared:
            if isinstance(each, tuple):
                require_known("argument with a formula in shared=:", each[0], regressed)
            elif not regressed:
                require_known("argument in shared=:", each, resolved.arguments)

    @property
    def variant(self) -> Variant:
        """The options that change the family."""
        is_gamma = resolve(self.family).make is dist.Gamma
        by_moments = is_gamma and not {"mean", "sd"}.isdisjoint([*self.settings, *self.shared])
        return Variant(by_moments, self.components, self.zero_inflated, self.ar, self.covariance)

    @property
    def resolved(self) -> Family:
        """The `Family` that it stands for, with its options."""
        return varied(self.family, self.variant)  # type: ignore[arg-type]  # a class is hashable

    def __repr__(self) -> str:
        parts = [
            self.family.__name__ if isinstance(self.family, type) else repr(self.family),
            *(f"{name}={value!r}" for name, value in self.settings.items()),
            *[f"shared={list(self.shared)!r}"] * bool(self.shared),
            *[f"covariance={self.covariance!r}"] * (self.covariance != "full"),
            *["zero_inflated=True"] * self.zero_inflated,
            *[f"components={self.components}"] * (self.components > 1),
            *[f"ar={self.ar}"] * bool(self.ar),
        ]
        return f"Emission({', '.join(parts)})"


def _shared_names(shared: object) -> tuple[SharedName, ...]:
    names: Any = [shared] if isinstance(shared, str) or not isinstance(shared, Iterable) else shared
    names = [tuple(name) if isinstance(name, list) else name for name in names]
    for name in [] if shared is None else names:
        is_pair = isinstance(name, tuple) and [type(part) for part in name] == [str, str]
        if not (is_pair or isinstance(name, str)):
            raise DataError(
                f"shared= takes names of arguments or terms, as in ['scale', 'x'], not {name!r}."
            )
    return () if shared is None else tuple(dict.fromkeys(names))


def resolve(family: FamilyName) -> Family:
    """The `Family` of a name or of a NumPyro class, without any options."""
    if isinstance(family, str) and family in FAMILIES:
        return FAMILIES[family]
    if isinstance(family, type) and issubclass(family, dist.Distribution):
        return family_of(family)  # type: ignore[arg-type]  # a class is hashable
    if not isinstance(family, str):
        raise DataError(
            "An emission is a family's name or a NumPyro distribution class such as "
            f"dist.Laplace, not {family!r}."
        )
    require_known("emission family", family, FAMILIES)
    return FAMILIES[family]


@functools.cache
def varied(name: FamilyName, variant: Variant) -> Family:
    """The family that ``name`` stands for, with any autoregression, components or zero mass."""
    family = GAMMA_BY_MOMENTS if variant.by_moments else resolve(name)
    written = name if isinstance(name, str) else name.__name__
    if variant.ar:
        if variant != Variant(ar=variant.ar) or not can_autoregress(family):
            raise DataError(
                "ar= needs a family of real numbers with a location, such as 'normal' or "
                f"'student_t', without components= or zero_inflated=. For {written!r}, put "
                "lag(column) in a formula."
            )
        return Autoregressive.of(family, variant.ar)
    if variant.covariance != "full":
        family = _with_structure(family, written, variant)
    is_saturated = family.is_symbolic or family.make is dist.BernoulliProbs
    if variant.zero_inflated and (is_saturated or family.is_vector or _can_be_negative(family)):
        raise DataError(
            f"zero_inflated=True is for counts and for positive numbers, and not for {written!r}."
        )
    if variant.components > 1:
        if is_saturated:
            raise DataError(
                f"components= cannot be told apart under {written!r}: a mixture of them is one "
                "more distribution over the same few values."
            )
        if variant.components > MAX_COMPONENTS:
            raise DataError(
                f"{variant.components:,} components is more than the limit of {MAX_COMPONENTS}."
            )
        family = WithComponents.of(family, variant.components)
    return ZeroInflated.of(family) if variant.zero_inflated else family


def _with_structure(family: Family, written: str, variant: Variant) -> Family:
    if kind.COVARIANCE not in family.arguments.values():
        raise DataError(f"covariance= is for multivariate families, and not for {written!r}.")
    require_columns(variant.covariance, 2)
    if (code := CovarianceCode.named(variant.covariance)).code == "VVV":
        return family
    if variant.components > 1:
        raise DataError(
            "With components=, the covariances have no structure: leave covariance out."
        )
    own = kind.structured_covariance(code)
    kinds = {
        name: own if each is kind.COVARIANCE else each for name, each in family.arguments.items()
    }
    return replace(family, arguments=kinds)


def _can_be_negative(family: Family) -> bool:
    given = dict.fromkeys(family.given, np.ones(1))
    return family.possible is None or bool(family.possible(-np.ones(1), **given).all())
