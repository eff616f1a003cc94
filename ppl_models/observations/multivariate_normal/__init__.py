"""The multivariate normal of HMMs and mixtures, with missing cells and a closed-form M-step.

`log_density` and `expected_moments` read plain rows, and `maximise` is the M-step. A kernel that
lays out its own rows, as the mixture's does, is built from the same parts: `conditioning` scores a
block of rows, `moments` holds the sums, and `m_step` updates one parameter at a time.
"""

from ppl_models.observations.multivariate_normal.m_step import maximise
from ppl_models.observations.multivariate_normal.moments import WeightedMoments
from ppl_models.observations.multivariate_normal.rows import expected_moments, log_density

__all__ = ["WeightedMoments", "expected_moments", "log_density", "maximise"]
