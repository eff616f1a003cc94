"""Plot the labels' probabilities along one covariate, with the others held at typical values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.core.errors import require_known
from ppl_models.regression.formulas import Design, variables
from ppl_models.results import canvas
from ppl_models.tables import columns

# Gives the training rows, which a fit may lack and a plot may not need.
type Training = Callable[[], pd.DataFrame]


class Along(NamedTuple):
    """The ``values`` of one covariate, and those at which the others are ``held``."""

    covariate: str
    values: Any
    is_discrete: bool
    held: dict[str, Any]

    @property
    def rows(self) -> pd.DataFrame:
        return pd.DataFrame(self.held | {self.covariate: list(self.values)})


def typical(column: pd.Series) -> Any:
    """A column's median, or its commonest level."""
    column = column.dropna()
    is_numeric = columns.is_numeric(column) and not isinstance(column.dtype, pd.CategoricalDtype)
    return column.sort_values().iloc[len(column) // 2] if is_numeric else column.mode()[0]


def typical_row(
    names: Sequence[str], training: Training, given: Mapping[str, Any] | None, subject: Hashable
) -> dict[str, Any]:
    """The ``given`` covariates, and the rest of ``names`` at their `typical` values."""
    row = dict(given or {})
    for name in row:
        require_known("covariate", name, [*names, *{subject} - {None}])
    return row | {name: typical(training()[name]) for name in names if name not in row}


def _short(value: Any) -> str:
    """A covariate's value. A number keeps three digits, or more if it is large, as a year is."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.6g}"


def held(row: Mapping[str, Any]) -> str:
    """A row of covariates, in words."""
    parts = (f"{name} = {_short(value)}" for name, value in row.items())
    return f"at {', '.join(parts)}" if row else ""


def key_title(noun: str, row: Mapping[str, Any]) -> str:
    """What a legend lists, and the covariates at which its curves are drawn."""
    return f"{noun}, {held(row)}" if row else noun


def along(
    design: Design,
    training: Training,
    covariate: str | None,
    values: Any,
    at: Mapping[str, Any] | None,
    subject: Hashable,
) -> Along:
    """Choose the points of a curve: by default the first covariate's levels or training range."""
    names = variables(design.formula)
    require_known("covariate", covariate := covariate or names[0], names)
    discrete = covariate in design.levels
    if values is None and discrete:
        values = design.levels[covariate]
    elif values is None:
        values = np.unique(training()[covariate].dropna().to_numpy().astype(float))
        discrete = len(values) == 2 or f"C({covariate})" in design.coded_levels
        if not (discrete or design.coded_levels):
            values = np.linspace(values[0], values[-1], 60)
    row = typical_row(names, training, {**(at or {}), covariate: None}, subject)
    del row[covariate]
    return Along(covariate, values, discrete, row)


def draw(
    along: Along,
    centre: Float[np.ndarray, "value panel label"],
    ends: Float[np.ndarray, "2 value panel label"] | None,
    titles: Sequence[str],
    ax: Any,
) -> np.ndarray:
    """A panel for each title, with each label's probability and any interval. Returns the axes."""
    values, discrete, n_labels = along.values, along.is_discrete, centre.shape[-1]
    ticks = (
        [f"{v:g}" if isinstance(v, float) else canvas.text(v) for v in values] if discrete else []
    )
    upright = sum(map(len, ticks)) > 24
    height = 2.6 + canvas.inches(titles) / len(titles)
    height += upright * min(max(map(len, ticks), default=0), 26) / 13
    axes = canvas.panels(ax, len(titles), 3 if len(titles) > 1 else 5.5, height, margin=2)
    for i, (panel, title) in enumerate(zip(axes, titles, strict=True)):
        for j, colour in enumerate(canvas.colours(n_labels)):
            x = np.arange(len(values)) + 0.4 * ((j + 0.5) / n_labels - 0.5) if discrete else values
            panel.plot(x, centre[:, i, j], "o" if discrete else "-", color=colour, ms=4)
            if ends is not None and discrete:
                panel.vlines(x, *ends[:, :, i, j], color=colour)
            elif ends is not None:
                panel.fill_between(x, *ends[:, :, i, j], color=colour, alpha=0.2, lw=0)
        if discrete:
            panel.set_xticks(range(len(values)), ticks, rotation=90 * upright)
            panel.set_xlim(-0.5, len(values) - 0.5)
        panel.set(xlabel=canvas.text(along.covariate), ylim=(-0.02, 1.02))
        panel.set_title(canvas.text(title), fontsize="medium")
    return axes
