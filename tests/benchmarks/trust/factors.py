"""What varies between planted problems, and the damage that is done to their data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# Each factor's levels with their chances. The first is that of a model to which it cannot apply.
LEVELS = {
    "separation": {"medium": 0.4, "close": 0.25, "wide": 0.35},
    "imbalance": {"even": 0.6, "rare": 0.4},
    "rotation": {"none": 0.5, "rotated": 0.5},
    "rounding": {"none": 0.75, "fine": 0.1, "coarse": 0.15},
    "outliers": {"none": 0.8, "one": 0.1, "1%": 0.1},
    "missing": {"none": 0.7, "10%": 0.3},
}
# Sequences and steps. There are only two sizes, because each is compiled for every model.
SIZES = {"small": (10, 30), "large": (20, 100)}


class Factors(NamedTuple):
    size: str
    separation: str
    imbalance: str
    rotation: str
    rounding: str
    outliers: str
    missing: str

    @classmethod
    def draw(cls, rng, size, applicable):
        levels = {}
        for name, chances in LEVELS.items():
            level = str(rng.choice(list(chances), p=list(chances.values())))
            levels[name] = level if name in applicable else next(iter(chances))
        return cls(size, **levels)

    @property
    def n_rows(self):
        return int(np.prod(SIZES[self.size]))

    @property
    def distance(self):
        """Between neighbouring labels, in sds of an observation."""
        return {"close": 2.0, "medium": 3.5, "wide": 7.0}[self.separation]

    @property
    def is_exact(self):
        """Whether the data still follows the planted model, so that true values exist."""
        return self.rounding == self.outliers == "none"

    def shares(self, rng, count):
        """Of each label. A rare one has 6% of a small data set and 2% of a large one."""
        shares = rng.uniform(1, 2, count)
        if self.imbalance == "rare":
            rare = 0.06 if self.size == "small" else 0.02
            shares[0] = shares[1:].sum() * rare / (1 - rare)
        return rng.permutation(shares / shares.sum())


class Planted(NamedTuple):
    """A model, data drawn from it, and the true parameters.

    ``identified`` names the parameters whose intervals are scored; by default, all.
    """

    model: Any
    data: pd.DataFrame
    truth: dict[str, np.ndarray]
    identified: tuple[str, ...] | None = None


class Entry(NamedTuple):
    """``plant(rng, factors)`` makes one problem, and heeds the ``applicable`` factors."""

    plant: Callable[[np.random.Generator, Factors], Planted]
    applicable: tuple[str, ...]


def damaged(y, rng, factors, sd=None, *, positive=False):
    """``y[row, column]`` with outliers, rounding and missing cells.

    ``sd`` is each column's sd within its narrowest label. Rounding is to a quarter of it or to all
    of it. An outlier lies 10 to 1,000 of the whole column's sds away.
    """
    y = np.array(y, float)
    count = {"none": 0, "one": 1, "1%": len(y) // 100}[factors.outliers]
    if count:
        shape = (count, y.shape[1])
        jumps = y.std(0) * 10 ** rng.uniform(1, 3, (count, 1)) * rng.uniform(0.5, 1, shape)
        rows = rng.choice(len(y), count, replace=False)
        y[rows] += np.ceil(jumps) if positive else jumps * rng.choice([-1, 1], shape)
    if factors.rounding != "none" and sd is not None:
        step = sd * {"fine": 0.25, "coarse": 1.0}[factors.rounding]
        y = step * np.maximum(np.round(y / step), 1 if positive else -np.inf)
    if factors.missing != "none":
        y[rng.random(y.shape) < 0.1] = np.nan
    return y
