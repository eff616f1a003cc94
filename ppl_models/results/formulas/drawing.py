"""Curves with their bands, as panels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_models.results import canvas, curves
from ppl_models.results.formulas.curves import Curve

_MOST_TICKS = 400


class Band(NamedTuple):
    """A curve, its ``estimate`` and any limits as ``[value, *dims]``, and the data's values."""

    curve: Curve
    columns: Mapping[str, np.ndarray]
    rug: np.ndarray


class _Panels(NamedTuple):
    """A band's numbers as ``[column, value, panel, label]``, with NaN for what is not shown."""

    numbers: np.ndarray
    titles: list[str]
    label_dim: str

    @classmethod
    def of(cls, band: Band, coords: Mapping[str, Sequence[Hashable]]) -> "_Panels":
        dims, is_emission = band.curve.predictor.dims, band.curve.inverse_link is not None
        label_dim, *others = dims if is_emission else dims[::-1]
        numbers = np.where(band.curve.shown, list(band.columns.values()), np.nan)
        numbers = np.moveaxis(numbers, 2 + dims.index(label_dim), -1)
        numbers = numbers.reshape(*numbers.shape[:2], -1, numbers.shape[-1])
        prefix, kept = "" if is_emission else "from ", ~np.isnan(numbers[0]).all((0, 2))
        titles = [f"{prefix}{label}" for dim in others for label in coords[dim]] or [""]
        return cls(numbers[:, :, kept], np.compress(kept, titles).tolist(), label_dim)


def draw(bands: Sequence[Band], coords: Mapping[str, Sequence[Hashable]], ax: Any) -> Any:
    """A line for each label. A predictor's other axis, if it has one, is spread over panels."""
    every = [_Panels.of(band, coords) for band in bands]
    ends = np.cumsum([len(each.titles) for each in every])
    height = 3 + max(canvas.inches([title]) for each in every for title in each.titles)
    axes = canvas.panels(ax, ends[-1], 3.6 if ends[-1] > 1 else 5.5, height, 3, margin=2)
    for band, (numbers, titles, _), own in zip(
        bands, every, np.split(axes, ends[:-1]), strict=True
    ):
        limits, curve = numbers[1:] if len(numbers) > 1 else None, band.curve
        suffix = {"response": "", "link": " (link scale)", "centred": " (centred)"}[curve.scale]
        for panel in curves.draw(curve.along, numbers[0], limits, titles, own):
            panel.set_ylabel(canvas.text(curve.predictor.prefix + suffix))
            panel.autoscale(axis="y")
            if len(band.rug):
                ticks = np.quantile(band.rug, np.linspace(0, 1, _MOST_TICKS), method="nearest")
                place = panel.get_xaxis_transform()
                panel.vlines(np.unique(ticks), 0, 0.03, "0.5", lw=0.5, transform=place)
    label_dim = every[0].label_dim
    canvas.key(axes, coords[label_dim], title=label_dim.removeprefix("to_"))
    return axes if len(axes) > 1 else axes[0]
