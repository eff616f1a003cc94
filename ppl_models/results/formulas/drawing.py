"""Curves with their bands, as panels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_models.results import canvas
from ppl_models.results.formulas.curves import Curve

_MOST_TICKS = 400


class Band(NamedTuple):
    """A curve, its ``estimate`` and any limits as ``[value, *dims]``, and the data's values."""

    curve: Curve
    columns: Mapping[str, np.ndarray]
    is_discrete: bool
    rug: np.ndarray


def draw(bands: Sequence[Band], coords: Mapping[str, Sequence[Hashable]], ax: Any) -> Any:
    """A line for each label. A predictor's other axis, if it has one, is spread over panels."""
    panels = []
    for band in bands:
        dims, is_emission = band.curve.predictor.dims, band.curve.inverse_link is not None
        label_dim, *others = dims if is_emission else dims[::-1]
        axis = dims.index(label_dim)
        shown = np.moveaxis(band.curve.shown, axis, 0).reshape(len(coords[label_dim]), -1)
        titles = [
            f"{'' if is_emission else 'from '}{each}" for dim in others for each in coords[dim]
        ]
        for i, title in enumerate(titles or [""]):
            if shown[:, i].any():
                columns = {
                    name: np.moveaxis(value, 1 + axis, 1).reshape(len(value), *shown.shape)[..., i]
                    for name, value in band.columns.items()
                }
                panels.append((band._replace(columns=columns), shown[:, i], title))
    axes = canvas.panels(ax, len(panels), 3.6 if len(panels) > 1 else 5.5, 3, 3, margin=1.5)
    for panel, (band, shown, title) in zip(axes, panels, strict=True):
        _panel(panel, band, shown)
        panel.set_title(canvas.text(title), fontsize="medium")
    canvas.key(axes, coords[label_dim], title=label_dim.removeprefix("to_"))
    return axes if len(axes) > 1 else axes[0]


def _panel(ax: Any, band: Band, shown: np.ndarray) -> None:
    curve, columns, colours = band.curve, band.columns, canvas.colours(len(shown))
    for label in np.flatnonzero(shown):
        x, colour = curve.values, colours[label]
        if band.is_discrete:
            x = np.arange(len(x)) + 0.6 * ((label + 0.5) / len(shown) - 0.5)
        ax.plot(x, columns["estimate"][:, label], "o" if band.is_discrete else "-", color=colour)
        if "lower" in columns:
            ends = columns["lower"][:, label], columns["upper"][:, label]
            if band.is_discrete:
                ax.vlines(x, *ends, color=colour)
            else:
                ax.fill_between(x, *ends, color=colour, alpha=0.2, lw=0)
    if band.is_discrete:
        ax.set_xticks(range(len(curve.values)), [canvas.text(value) for value in curve.values])
    elif len(band.rug):
        ticks = np.quantile(band.rug, np.linspace(0, 1, _MOST_TICKS), method="nearest")
        ax.vlines(np.unique(ticks), 0, 0.03, "0.5", lw=0.5, transform=ax.get_xaxis_transform())
    scale = {"response": "", "link": " (link scale)", "centred": " (centred)"}[curve.scale]
    ax.set(xlabel=canvas.text(curve.covariate), ylabel=canvas.text(curve.predictor.stem + scale))
