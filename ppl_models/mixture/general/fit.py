"""The fitted mixture of any emissions: its plots, joined to its `predictions`."""

import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.mixture.general import plots
from ppl_models.mixture.general.bound import BoundUnits
from ppl_models.mixture.general.predictions import UnitPredictions
from ppl_models.mixture.results.plots import plot_uncertainty
from ppl_models.regression.formulas import Design
from ppl_models.results.formulas.fit import FormulaFit


@storable("general_mixture_fit")
class GeneralMixtureFit(UnitPredictions, FormulaFit[BoundUnits]):
    """A fitted `Mixture`.

    Methods take new data, or by default the training data with its known labels. Per-row results
    keep the data's index and row order, and the rows of a group have their component in common. On
    a posterior they average over the draws, or over ``draws`` evenly spaced ones.
    """

    plot_clusters = plots.plot_clusters
    plot_membership = plots.plot_membership
    plot_profiles = plots.plot_profiles
    plot_uncertainty = plot_uncertainty

    @property
    def _designs(self) -> dict[str, Design]:
        return self.bound.encoding.designs

    def _formula_rows(self, prefix: str) -> pd.DataFrame:
        return self.bound.training_data.frame
