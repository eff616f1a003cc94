"""Bayesian latent-structure models, fitted by EM, MAP, SVI or NUTS and reported through ArviZ."""

from ppl_models.execution import imports as _imports  # noqa: F401

# isort: split
from ppl_models import datasets, distributions, ports
from ppl_models.core.errors import DataError, FitWarning
from ppl_models.hmm.model import HMM, HMMMixture
from ppl_models.mixture.deep.model import DeepGaussianMixture
from ppl_models.mixture.general.model import Mixture
from ppl_models.mixture.model import GaussianMixture
from ppl_models.observations.emission import Emission
from ppl_models.programs.calls import calibrate, infer, load
from ppl_models.results.fit import Fit
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.model import LDA, SupervisedLDA
from ppl_models.workflow.comparison import compare, select

__all__ = [
    "HMM",
    "LDA",
    "Corpus",
    "DataError",
    "DeepGaussianMixture",
    "Emission",
    "Fit",
    "FitWarning",
    "GaussianMixture",
    "HMMMixture",
    "Mixture",
    "SupervisedLDA",
    "calibrate",
    "compare",
    "datasets",
    "distributions",
    "infer",
    "load",
    "ports",
    "select",
]


def __getattr__(name: str) -> object:
    """Import ``ppl.sklearn`` on first use, since scikit-learn is slow to import."""
    if name == "sklearn":
        import importlib

        return importlib.import_module("ppl_models.sklearn")
    raise AttributeError(f"module 'ppl_models' has no attribute {name!r}")
