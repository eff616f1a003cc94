"""No plot's text overlaps other text or leaves the figure, and each draws where it is told."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text

from tests.plots.gallery import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")


def drawn_texts(figure, monkeypatch):
    """The text that reaches the canvas, with the box that each piece fills."""
    figure.canvas.draw()
    boxes, draw = {}, Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer).padded(-1)

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", record)
        figure.draw(figure.canvas.get_renderer())
    return boxes


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.ci), 4, 10])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_nothing_overlaps_or_is_cut_off(family, count, monkeypatch):
    for name, plot in family(count).items():
        figure = np.ravel(plot())[0].figure
        boxes = drawn_texts(figure, monkeypatch)
        for text, box in boxes.items():
            assert all(figure.bbox.contains(*corner) for corner in box.corners()), (name, text)
            assert "$" not in text.get_text().replace(r"\$", "") or "mathdefault" in text.get_text()
        for (a, box), (b, other) in itertools.combinations(boxes.items(), 2):
            assert not box.overlaps(other), (name, a, b)

        own, ax = plt.subplots()
        assert all(panel.figure is own and panel.has_data() for panel in np.ravel(plot(ax=ax))), (
            name
        )
        plt.close("all")
