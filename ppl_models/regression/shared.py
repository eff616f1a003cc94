"""Regression coefficients of which some terms are common to all labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.circular import Angles
from ppl_models.core.errors import DataError
from ppl_models.core.parameters.base import SharedEntries
from ppl_models.core.parameters.shared import UNEQUAL, SharedPrior, differs_along
from ppl_models.regression import syntax, terms
from ppl_models.regression.autoregression import LagSlopes
from ppl_models.regression.coefficients import RegressionCoefficients
from ppl_models.regression.formulas import INTERCEPT
from ppl_models.regression.syntax import source


def _factors(term: str) -> list[str]:
    """A term's factors, written in one way and sorted."""
    text = re.sub(r"[\s`]", "", term)
    text = re.sub(r"\blag\(([^(),]+),(?:steps=)?(\d+)\)", r"lag(\1,\2)", text)
    return sorted(re.sub(r"\b(lag\([^(),]+),1\)", r"\1)", text).split(":"))


def _with_line(term: str) -> list[str]:
    """The term, and if it is a smooth its straight line too."""
    if not re.search(r"\bs\(", term) or re.search(r"[|\[]", term):
        return [term]
    return [source(each) for each in syntax.parse(terms.parse(f"0 + {term}").plain).terms]


def columns_of(term: str, columns: Sequence[str]) -> Bool[np.ndarray, " term"]:
    """Which columns of a design belong to ``term``: all those of a factor, or one by its name."""
    wanted = [_factors(INTERCEPT if name.strip() == "1" else name) for name in _with_line(term)]
    without_levels = (re.sub(r"\[.*?\](?=:|$)", "", column) for column in columns)
    pairs = zip(columns, without_levels, strict=True)
    return np.array([any(_factors(name) in wanted for name in names) for names in pairs])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class SharedTerms(RegressionCoefficients):
    """Coefficients ``[label, term, ...]`` that are equal across labels where ``is_shared``.

    ``separate`` is the parameter without sharing. Its coordinates are joined in one block, in which
    the first label's stand for the shared terms. ``counted`` is ``separate`` with the other labels'
    copies fixed, so that its prior counts each shared term once.
    """

    separate: RegressionCoefficients
    counted: RegressionCoefficients
    is_shared: Bool[np.ndarray, "*shape"]

    @classmethod
    def of(
        cls, name: str, separate: RegressionCoefficients, terms: Bool[np.ndarray, " term"]
    ) -> "SharedTerms":
        shape = separate.shape
        is_shared = np.broadcast_to(terms.reshape(-1, *[1] * (len(shape) - 2)), shape).copy()
        if (differs_along(separate.fixed, 0) & is_shared).any():
            raise DataError(f"fixed[{name!r}] {UNEQUAL}.")
        is_copy = is_shared & (np.indices(shape)[0] > 0)
        movable = separate.movable & ~is_copy.reshape(separate.movable.shape)
        index, fixed = np.flatnonzero(movable), np.where(is_copy, 0, separate.fixed)
        return cls(
            separate.fixed,
            movable.reshape(1, -1),
            index,
            separate.center,
            separate.scale,
            separate.prior,
            weak=separate.weak,
            separate=separate,
            counted=replace(separate, fixed=fixed, movable=movable, index=index),
            is_shared=is_shared,
        )

    def _averaged(self, value: Numbers) -> Numbers:
        mean = value.mean(-len(self.shape), keepdims=True)
        return namespace(value, self.fixed).where(self.is_shared & self.varies, mean, value)

    def _copied(self, value: Numbers) -> Numbers:
        first = value[(..., slice(1), *[slice(None)] * (len(self.shape) - 1))]
        return namespace(value, self.fixed).where(self.is_shared, first, value)

    def _separately(self, grid: Numbers) -> Numbers:
        """The coefficients at ``grid``, with the shared coordinates copied to every label."""
        return self.separate.from_grid(self.separate._as_grid(self._copied(self._as_value(grid))))

    def from_grid(self, grid: Numbers) -> Numbers:
        """The value. A shared intercept is equal where covariates are zero, not at their means."""
        return self._averaged(self._separately(grid))

    def to_grid(self, value: Numbers) -> Numbers:
        coordinates = self.separate._as_value(self.separate.to_grid(value))
        return self._as_grid(self._averaged(coordinates)) * self.movable

    def pack(self, value: Numbers) -> Numbers:
        return self.separate.pack(value)

    def unpack(self, packed: Numbers) -> Numbers:
        return self.from_grid(self.to_grid(self.separate.unpack(packed)))

    def standardised(self, value: Numbers) -> Numbers:
        return self.separate.standardised(value)

    def log_prior(self, value: Numbers) -> Numbers:
        """The weak prior is on the coordinates, and a user's on the reported values."""
        return self.counted.log_prior(self._separately(self.to_grid(value)) if self.weak else value)

    def sample(self, key: jax.Array) -> jax.Array:
        separate = self.separate
        drawn = (
            separate.sample_sharing(key, self.is_shared)
            if isinstance(separate, LagSlopes)
            else separate.sample(key)
        )
        if self.weak:
            return self.from_grid(
                self._as_grid(self.separate._as_value(self.separate.to_grid(drawn)))
            )
        return self._copied(drawn)

    def distribution(self) -> dist.Distribution:
        return SharedPrior(self)

    def describe(self) -> str:
        return f"{self.separate.describe()}, {'' if self.is_shared.all() else 'partly '}shared"

    @property
    def angles(self) -> Angles | None:
        angles = self.counted.angles
        return angles and angles._replace(entries=self.varies & angles.entries.any(0))

    @property
    def shared_entries(self) -> SharedEntries:
        return SharedEntries(self.is_shared)

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        return self.separate.same(value, other, tolerance)

    def flaw(self, value: np.ndarray) -> str | None:
        return UNEQUAL if (differs_along(value, 0) & self.is_shared).any() else None

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self.separate.at_boundary(value)
