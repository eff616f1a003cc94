"""The mixtures and topic models as scikit-learn estimators, which only translate.

Each takes its model's own arguments, and keeps the library's fit as ``fit_``.
"""

from ppl_models.sklearn.mixtures import DeepGaussianMixture, GaussianMixture
from ppl_models.sklearn.topics import LDA, SupervisedLDA

__all__ = ["LDA", "DeepGaussianMixture", "GaussianMixture", "SupervisedLDA"]
