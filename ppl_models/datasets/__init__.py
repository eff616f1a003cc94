"""Simulated data sets, each with the truth that generated it."""

from ppl_models.datasets.classes import simulate_classes, simulate_regressions
from ppl_models.datasets.clusters import simulate_clusters, simulate_deep_clusters
from ppl_models.datasets.documents import simulate_corpus
from ppl_models.datasets.sequences import simulate_casino, simulate_panel
from ppl_models.datasets.simulated import Simulated

__all__ = [
    "Simulated",
    "simulate_casino",
    "simulate_classes",
    "simulate_clusters",
    "simulate_corpus",
    "simulate_deep_clusters",
    "simulate_panel",
    "simulate_regressions",
]
