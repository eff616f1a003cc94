"""A table of `compare` as one curve for each kind of model, as in mclust's plot of BIC."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import pandas as pd

from ppl_models.results import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "os^vDP*"


def is_grid(places: Sequence[tuple[str, int] | None]) -> TypeGuard[Sequence[tuple[str, int]]]:
    """Whether each model has a kind and a size of its own, with several of both."""
    known = {place for place in places if place is not None}
    return len(known) == len(places) and all(
        len(set(each)) > 1 for each in zip(*known, strict=True)
    )


def plot_curves(
    table: pd.DataFrame, places: Sequence[tuple[str, int]], ax: "Axes | None" = None
) -> "Axes":
    """Each model's distance from the best, which is circled, against its size.

    The scale is logarithmic beyond the first few units, so poor models leave room for the rest.
    """
    criterion = next(name for name in table if name.endswith("_diff")).removesuffix("_diff")
    gaps = table[f"{criterion}_diff"].abs().to_numpy(float)
    trusted = table["trustworthy"].to_numpy(bool)
    kinds, sizes = (np.array(each) for each in zip(*places, strict=True))
    # The table is ranked, so the legend lists the kinds from the best down.
    names, ax, lines = list(dict.fromkeys(kinds.tolist())), canvas.axes(ax, 8, 4.8), []
    for i, (name, colour) in enumerate(zip(names, canvas.colours(len(names)), strict=True)):
        own = np.flatnonzero(kinds == name)
        own, marker = own[np.argsort(sizes[own])], _MARKERS[i % len(_MARKERS)]
        lines += ax.plot(sizes[own], gaps[own], color=colour, marker=marker, linewidth=1)
        own = own[~trusted[own]]
        ax.scatter(sizes[own], gaps[own], c="white", edgecolors=[colour], marker=marker, zorder=3)
    ax.scatter(sizes[0], gaps[0], s=220, facecolors="none", edgecolors=canvas.MODEL, zorder=4)
    ax.set_yscale("symlog", linthresh=10)
    ax.set_ylim(1.5 * gaps.max(where=np.isfinite(gaps), initial=10), -2)
    canvas.plain_numbers(ax.yaxis)
    doubt = "" if trusted.all() else "; hollow fits should not be trusted"
    ax.set_xlabel(f"number of components{doubt}")
    ax.set_ylabel(f"{criterion.upper()} {'below' if criterion == 'elpd' else 'above'} the best")
    canvas.whole_numbers(ax.xaxis)
    canvas.key(ax, names, lines, "covariance")
    return ax
