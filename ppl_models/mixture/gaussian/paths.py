"""The Gaussians of a finite mixture. Each is a path: one component from every layer."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters.base import Numbers


class Gaussians(NamedTuple):
    """A path's covariance is ``noise + loadings @ loadings.T``; dense noise has no factors."""

    log_weight: Float[Numbers, " path"]
    mean: Float[Numbers, "path column"]
    loadings: Float[Numbers, "path column factor"]
    noise: Float[Numbers, "path column ..."]

    @property
    def is_dense(self) -> bool:
        return self.noise.ndim == 3

    @property
    def covariance(self) -> Float[Numbers, "path column column"]:
        if self.is_dense:
            return self.noise
        identity = np.eye(self.mean.shape[1], dtype=self.noise.dtype)
        return self.noise[..., None] * identity + self.loadings @ self.loadings.mT

    def dense(self) -> "Gaussians":
        return self._replace(loadings=self.loadings[..., :0], noise=self.covariance)
