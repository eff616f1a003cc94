"""Plots of a hidden Markov model. Each is a method of `HMMFit`, and returns its axes."""

from ppl_models.hmm.results.plots.dynamics import plot_effects, plot_occupancy, plot_transitions
from ppl_models.hmm.results.plots.observations import plot_emissions, plot_residuals
from ppl_models.hmm.results.plots.paths import plot_sequences, plot_states, plot_trellis

__all__ = [
    "plot_effects",
    "plot_emissions",
    "plot_occupancy",
    "plot_residuals",
    "plot_sequences",
    "plot_states",
    "plot_transitions",
    "plot_trellis",
]
