"""Draw states on a circle, with arrows between them and labels that keep clear of each other."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Complex, Float

from ppl_models.results import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more states, their names go in a legend.
MOST_NAMED = 12
# The inches in one unit of the drawing, whose circle has a radius of 1.
SCALE = 2.3
# The room that a character of a small label needs, in those units.
_CHARACTER = complex(0.036, 0.075)

type Move = tuple[int, int]


def places_of(count: int) -> Complex[np.ndarray, " state"]:
    """Clockwise from the left."""
    return -np.exp(-2j * np.pi * np.arange(count) / count)


def width_of(share: float) -> float:
    """The width of an arrow, as a ``share`` of the widest."""
    return 0.3 + 4 * share


def _arc(start: complex, end: complex, bend: float, t: np.ndarray) -> Complex[np.ndarray, " point"]:
    """Points along Matplotlib's ``arc3`` curve."""
    control = (start + end) / 2 - 1j * bend * (end - start)
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end


def _label_places(
    arcs: Mapping[Move, Complex[np.ndarray, " point"]], size: complex
) -> dict[Move, complex]:
    """For labels of this ``size``, the point of each arc that is clearest of all the others."""

    def distance(points: np.ndarray, others: Sequence[complex] | np.ndarray) -> np.ndarray:
        """To the nearest of ``others``, in widths or heights of a label."""
        gaps = points[:, None] - np.asarray(others, complex)
        apart = np.maximum(np.abs(gaps.real) / size.real, np.abs(gaps.imag) / size.imag)
        return apart.min(1, initial=np.inf)

    chosen: dict[Move, complex] = {}
    for move in [*arcs] * 3:
        points = arcs[move]
        labels = [place for other, place in chosen.items() if other != move]
        lines = [point for other, arc in arcs.items() if other != move for point in arc]
        off_centre = np.abs(np.linspace(-1, 1, len(points)))
        clearance = 10 * distance(points, labels).clip(max=1.1) + distance(points, lines).clip(
            max=0.7
        )
        chosen[move] = points[np.argmax(clearance - 0.1 * off_centre)]
    return chosen


def _name(ax: "Axes", name: Hashable, place: complex, radius: float) -> None:
    """Write a node's name beside it, on the side that faces away from the others."""
    edge = place * (1 + radius)
    ax.annotate(
        canvas.text(name, 20),
        (edge.real, edge.imag),
        (5 * place.real, 5 * place.imag),
        textcoords="offset points",
        ha=("right", "center", "left")[1 + int(np.sign(round(place.real, 6)))],
        va=("top", "center", "bottom")[1 + int(np.sign(place.imag) * (abs(place.imag) > 0.7))],
        annotation_clip=False,
    )


def draw(
    ax: "Axes",
    names: Sequence[Hashable],
    inside: Sequence[str],
    shares: Mapping[Move, float],
    labels: Mapping[Move, str],
) -> None:
    """Nodes with some text ``inside``, and for each move an arrow and perhaps a label.

    ``shares`` are the arrows' widths, as shares of the widest.
    """
    from matplotlib.patches import Circle, FancyArrowPatch

    count, colours = len(names), canvas.colours(len(names))
    places, radius = places_of(count), min(0.21, 0.6 * np.sin(np.pi / max(count, 2)))
    centred: dict[str, Any] = {"ha": "center", "va": "center", "size": "small"}
    nodes, arcs = [], {}
    for name, text, place, colour in zip(names, inside, places, colours, strict=True):
        style = {"fc": (*colour[:3], 0.35), "ec": colour, "lw": 2.5, "clip_on": False}
        nodes.append(ax.add_patch(Circle((place.real, place.imag), radius, **style)))
        ax.text(place.real, place.imag, text, **centred)
        if count <= MOST_NAMED:
            _name(ax, name, place, radius)
    for (i, j), share in shares.items():
        start, end = places[i], places[j]
        # A move with a way back bends, so that the two lie apart.
        bend = (0.25 if count > 2 else 0.35) / abs(end - start) * ((j, i) in shares)
        bend *= 1 if labels else 0.5
        ax.add_patch(
            FancyArrowPatch(
                (start.real, start.imag),
                (end.real, end.imag),
                patchA=nodes[i],
                patchB=nodes[j],
                connectionstyle=f"arc3,rad={bend}",
                color=colours[i],
                arrowstyle="-|>",
                mutation_scale=13,
                lw=width_of(share),
                shrinkB=5,
            )
        )
        points = _arc(start, end, bend, np.linspace(0, 1, 61))
        arcs[i, j] = points[np.abs(points[:, None] - places).min(1) > radius + 0.25]
    if labels:
        lines = [text.split("\n") for text in labels.values()]
        longest, tallest = max(len(line) for each in lines for line in each), max(map(len, lines))
        size = complex(_CHARACTER.real * longest, _CHARACTER.imag * tallest)
        for move, place in _label_places(arcs, size).items():
            box = {"fc": "white", "ec": colours[move[0]], "lw": 0.6, "boxstyle": "round,pad=0.15"}
            ax.text(place.real, place.imag, labels[move], bbox=box, **centred)
    low, high = _extent(places.real, radius), _extent(places.imag, radius)
    ax.set(xlim=low, ylim=high, aspect="equal")
    ax.set(xticks=[], yticks=[], frame_on=False)


def _extent(coordinates: Float[np.ndarray, " state"], radius: float) -> tuple[float, float]:
    return coordinates.min() - radius - 0.1, coordinates.max() + radius + 0.1


def figure_size(names: Sequence[Hashable]) -> tuple[float, float]:
    """The inches that the drawing needs at `SCALE`, with the names around it and a title."""
    places, wrapped = places_of(len(names)), [canvas.text(name, 20).split("\n") for name in names]
    longest = max(len(line) for lines in wrapped for line in lines)
    around = 0.35 * max(map(len, wrapped)) * (len(names) > 2)
    return (
        SCALE * (np.ptp(places.real) + 0.62) + 0.18 * longest + 0.3,
        SCALE * (np.ptp(places.imag) + 0.62) + around + 0.8,
    )
