"""Plots show the numbers that the fit gives."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba

import ppl_models as ppl


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def test_a_state_has_one_colour_and_the_trellis_shows_viterbis_path():
    rolls, known, _ = ppl.datasets.simulate_casino()
    loaded = (known.decode(rolls) == "loaded").to_numpy()
    ax = known.plot_states(rolls)
    legend = [to_rgba(handle.get_facecolor()) for handle in ax.figure.legends[0].legend_handles]
    np.testing.assert_array_equal(ax.collections[-1].get_facecolors(), np.array(legend)[loaded * 1])
    image = known.plot_sequences(rolls).images[0]
    assert [image.to_rgba(code) for code in (0, 1)] == legend
    np.testing.assert_array_equal(
        known.plot_trellis(rolls, steps=60).lines[0].get_ydata(), loaded[:60]
    )


def test_effects_are_the_transition_matrices():
    truth, rewards = ppl.datasets.simulate_panel().truth, [0.0, 0.4, 1.0]
    drawn = [[line.get_ydata() for line in ax.lines] for ax in truth.plot_effects(values=rewards)]
    np.testing.assert_allclose(
        np.moveaxis(drawn, -1, 0), truth.transition_matrix({"reward": rewards})
    )


def test_an_ellipse_holds_its_share_of_the_component():
    from matplotlib.path import Path

    truth = ppl.datasets.simulate_clusters().truth
    rows = truth.simulate(900, components=True)
    for k, line in enumerate(truth.plot_clusters(rows, prob=0.5).lines):
        own = truth.simulate(30_000, components=True).query(f"component_1 == {k}")[["x1", "x2"]]
        assert Path(line.get_xydata()).contains_points(own).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_the_traces_before_alignment_switch_and_those_after_do_not():
    rng = np.random.default_rng(0)
    fit = ppl.HMM(2, "normal").fit(
        rng.normal(size=30) + 0.8 * (np.arange(30) > 14), "nuts", draws=300
    )
    before, after = (
        [line.get_ydata() for line in ax.lines[:2]] for ax in fit.plot_alignment("y_loc")
    )
    np.testing.assert_array_equal(after, fit.draws["y_loc"].reshape(-1, 2).T)
    np.testing.assert_array_equal(np.sort(before, 0), np.sort(after, 0))
    assert np.mean(before[0] != after[0]) == (fit.report.orders[..., 0] != 0).mean() > 0.1


def test_states_are_drawn_along_an_index_of_dates():
    rolls, known, _ = ppl.datasets.simulate_casino()
    days = pd.date_range("2020-01-01", periods=len(rolls), name="day")
    for index in (days, days.to_period("D"), days.tz_localize("Asia/Tokyo")):
        ax = known.plot_states(rolls.set_axis(index))
        assert (ax.lines[0].get_xdata() == days).all()
        assert ax.get_xlabel() == "day"


def test_the_graph_names_its_nodes_and_the_curves_are_the_occupancy():
    model = ppl.HMM(["well", "ill", "dead"], {}, known="state", time="years")
    fit = model.with_params(initial=[1, 0, 0], rate=[[0, 0.25, 0], [0, 0, 0.5], [0, 0, 0]])
    written = {text.get_text() for text in fit.plot_transitions().texts}
    assert written == {"well", "ill", "dead", "4.0", "2.0", "", "0.25", "0.50"}
    times, well = fit.plot_occupancy(10).lines[0].get_data()
    np.testing.assert_allclose(well, np.exp(-0.25 * times))


def two_states(leaving):
    moves = [[1 - leaving, leaving], [2 * leaving, 1 - 2 * leaving]]
    model = ppl.HMM(["calm", "wild"], "normal")
    return model.with_params(initial=[1, 0], transition=moves, y_loc=0, y_scale=[1, 3])


def test_the_graph_shows_the_rare_moves_of_lasting_states():
    written = {text.get_text() for text in two_states(0.002).plot_transitions().texts}
    assert written == {"calm", "wild", "0.998", "0.996", "0.0020", "0.0040"}


def test_occupancy_is_drawn_until_it_has_levelled_off():
    known = two_states(0.1)
    bound = known.model.bind(known.simulate(length=5000))
    steps, calm = type(known)(bound, known.values).plot_occupancy().lines[0].get_data()
    assert 2 * 13 <= steps[-1] <= 4 * 13  # 0.7 ** 13 is the first power below 0.01
    np.testing.assert_allclose(calm, 2 / 3 + 0.7**steps / 3)


def test_a_death_is_not_shaded_before_its_time():
    model = ppl.HMM(["alive", "dead"], {}, known="state", time="years", exact="dead")
    fit = model.with_params(initial=[1, 0], rate=[[0, 0.1], [0, 0]])
    ax = fit.plot_states(pd.DataFrame({"years": [0, 1, 9], "state": ["alive", "alive", "dead"]}))
    assert ax.collections[0].get_paths()[0].contains_point((8.5, 0.5))
