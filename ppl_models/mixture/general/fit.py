"""The fitted mixture of any emissions: its plots, joined to its `predictions`."""

from ppl_models.core.codec import storable
from ppl_models.mixture.general import plots
from ppl_models.mixture.general.predictions import UnitPredictions
from ppl_models.mixture.results.plots import plot_uncertainty


@storable("general_mixture_fit")
class GeneralMixtureFit(UnitPredictions):
    """A fitted `Mixture`.

    Methods take new data, or by default the training data with its known labels. Per-row results
    keep the data's index and row order, and the rows of a group have their component in common. On
    a posterior they average over the draws, or over ``draws`` evenly spaced ones.
    """

    plot_clusters = plots.plot_clusters
    plot_membership = plots.plot_membership
    plot_profiles = plots.plot_profiles
    plot_uncertainty = plot_uncertainty
