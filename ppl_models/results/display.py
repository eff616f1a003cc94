"""Models and fits as text and as HTML, from one description."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_models.core.parameters import Layout, Values
from ppl_models.results.findings import as_html

_MOST_ENTRIES = 40


class Card(NamedTuple):
    """What printing a model or a fit shows: a heading, warnings, and titled two-column tables."""

    heading: str
    warnings: Sequence[str]
    sections: dict[str, dict[str, str]]

    def text(self) -> str:
        lines = [self.heading, *(f"Do not trust this fit: {warning}" for warning in self.warnings)]
        for title, pairs in self.sections.items():
            width = max(map(len, pairs), default=0)
            lines += [title, *(f"  {name:<{width}}  {text}" for name, text in pairs.items())]
        return "\n".join(lines)

    def html(self) -> str:
        parts = [f"<p><strong>{as_html(self.heading)}</strong></p>"]
        parts += [
            '<p style="color:#c0392b"><strong>Do not trust this fit:</strong> '
            f"{as_html(warning)}</p>"
            for warning in self.warnings
        ]
        for title, pairs in self.sections.items():
            cells = "".join(
                f'<tr><th style="text-align:left">{as_html(name)}</th><td '
                f'style="text-align:left">{as_html(text)}</td></tr>'
                for name, text in pairs.items()
            )
            parts.append(
                f'<table><caption style="text-align:left">{as_html(title)}</caption>{cells}</table>'
            )
        return f"<div>{''.join(parts)}</div>"


def table_html(table: pd.DataFrame, **options: int) -> str:
    """A frame as HTML, in which a notebook shows dollar signs as typed."""
    return table.to_html(**options).replace("$", as_html("$"))


def estimates(values: Values, layout: Layout, hidden: Values) -> dict[str, str]:
    """One line per row of each small parameter, and only the shape of a large one.

    ``hidden`` masks the entries that are not to be written out.
    """
    lines = {}
    for name, dims in layout.dims.items():
        value, labels = np.asarray(values[name]), layout.written_labels(name)
        if name in hidden and not hidden[name].all():
            # A row or column is dropped if its entries are all hidden, or are zeros beside those.
            is_shown = ~hidden[name] & (value != 0)
            for axis in range(value.ndim):
                others = tuple(np.delete(range(value.ndim), axis))
                kept = is_shown.any(others) | ~hidden[name].any(others)
                value = value.compress(kept, axis)
                labels[axis] = np.compress(kept, labels[axis]).tolist()
        if value.size > _MOST_ENTRIES or (name in hidden and hidden[name].all()):
            lines[name] = " x ".join(
                f"{size} {dim}" for dim, size in zip(dims, layout.shape(name), strict=True)
            )
        elif not dims:
            lines[name] = f"{value:.4g}"
        else:
            for index in np.ndindex(value.shape[:-1]):
                row = ", ".join(axis[i] for axis, i in zip(labels, index, strict=False))
                lines[f"{name}[{row}]" if row else name] = "   ".join(
                    f"{label}: {entry:.4g}"
                    for label, entry in zip(labels[-1], value[index], strict=True)
                )
    return lines
