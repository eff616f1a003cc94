"""What all plots share: colours, labels, panels and intervals. Matplotlib loads on first use."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models.core.errors import DataError, require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

DATA, MODEL = "0.8", "black"
_LINE_INCHES = 0.17
# Marks the figures that the library made, and so may resize.
_OURS = "ppl_models"


def colours(count: int) -> list[Any]:
    """One per label, the same in every plot: Petroff's ten for colour-blind readers, then paler."""
    from matplotlib import colors, style

    ten = colors.to_rgba_array(style.library["petroff10"]["axes.prop_cycle"].by_key()["color"])
    return [tuple(1 - (1 - ten[i % 10]) * 0.55 ** (i // 10 % 3)) for i in range(count)]


def text(label: object, width: int = 26) -> str:
    """A user's label as typed, never read as mathematics, and wrapped to ``width``."""
    return "\n".join(textwrap.wrap(str(label), width)).replace("$", r"\$")


def inches(labels: Iterable[object], width: int = 26) -> float:
    """The height that a list of labels needs, were each as tall as the tallest."""
    lines = [text(label, width).count("\n") + 1 for label in labels]
    return len(lines) * (max(lines, default=0) * _LINE_INCHES + 0.09)


def axes(ax: Any, width: float = 7.0, height: float = 3.6) -> "Axes":
    """``ax``, or else the axes of a new figure of this size."""
    return panels(ax, 1, width, height)[0]


def panels(
    ax: Any,
    count: int,
    width: float,
    height: float,
    per_row: int = 4,
    margin: float = 0,
) -> np.ndarray:
    """``count`` axes: those given, one given that is divided, or a new figure's.

    ``margin`` is the further width that a new figure needs for its labels.
    """
    n_rows = math.ceil(count / per_row)
    n_columns = math.ceil(count / n_rows)
    return _grid(ax, count, (n_columns * width + margin, n_rows * height), n_columns, [1] * n_rows)


def stacked(ax: Any, width: float, heights: Sequence[float]) -> np.ndarray:
    """`panels` of these heights, one above another."""
    return _grid(ax, len(heights), (width, sum(heights) + 0.3), 1, heights)


def _grid(
    ax: Any, count: int, size: tuple[float, float], n_columns: int, heights: Sequence[float]
) -> np.ndarray:
    import matplotlib.pyplot as plt

    shape = len(heights), n_columns
    if ax is None:
        figure = plt.figure(figsize=size, layout="constrained", gid=_OURS)
        grid = figure.add_gridspec(*shape, height_ratios=heights)
    elif np.size(ax) == count:
        return np.ravel(ax)
    elif np.ndim(ax):
        raise DataError(f"This plot has {count} panels, so ax must be one Axes or {count} of them.")
    else:
        figure, grid = ax.figure, ax.get_subplotspec().subgridspec(*shape, height_ratios=heights)
        ax.remove()
    made = np.array([figure.add_subplot(grid[i]) for i in range(count)])
    for panel in made:
        panel.spines[["top", "right"]].set_visible(False)
    return made


def swatches(count: int) -> list[Any]:
    """A legend's patch of each label's colour."""
    from matplotlib.patches import Patch

    return [Patch(color=colour) for colour in colours(count)]


def key(ax: Any, labels: Sequence[object], handles: Any = None, title: object = None) -> None:
    """A legend beside the axes, by default of the labels' colours."""
    handles = handles or swatches(len(labels))
    options = {"title": title and text(title), "frameon": False, "alignment": "left"}
    names, every = [text(label) for label in labels], np.ravel(ax)
    figure = every[-1].figure
    if figure.get_gid() == _OURS:
        legend = figure.legend(handles, names, loc="outside right upper", **options)
        needed = legend.get_window_extent().height / figure.dpi + 0.3
        figure.set_figheight(max(figure.get_figheight(), needed))
    else:
        every[-1].legend(handles, names, loc="upper left", bbox_to_anchor=(1.01, 1), **options)


def list_down(ax: "Axes", labels: Sequence[object], width: int = 26) -> np.ndarray:
    """Name the rows of a horizontal chart, the first at the top, and return their positions."""
    places = np.arange(len(labels))
    ax.set_yticks(places, [text(label, width) for label in labels])
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return places


def whole_numbers(axis: "Axis") -> None:
    """Put an axis's ticks at whole numbers only."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def plain_numbers(*axes: "Axis") -> None:
    """Write a logarithmic axis's ticks as 0.1 and 1,000, and not as powers of ten."""
    for axis in axes:
        axis.set_major_formatter("{x:,.10g}")
        axis.set_minor_formatter("")


def limits(draws: np.ndarray, prob: float) -> np.ndarray:
    """The equal-tailed interval over the first axis, as ``[2, ...]``."""
    require_probability("prob", prob)
    return np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], 0)
