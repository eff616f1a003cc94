"""The permutations of one layer's components that leave the posterior as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.inference.alignment import Permutations
from ppl_models.mixture.data import MixtureEncoding
from ppl_models.mixture.deep.layers import layers_of


@dataclass(frozen=True, eq=False)
class Components(Permutations):
    """One layer's components, which ``describe`` may tell apart better than their entries do."""

    describe: Callable[[Values], Float[np.ndarray, "draw label feature"]] | None = None

    def features(self, draws: Values) -> Float[np.ndarray, "draw label feature"]:
        return super().features(draws) if self.describe is None else self.describe(draws)


def plain_sort_keys(
    encoding: MixtureEncoding, structure: str, values: Values
) -> Float[np.ndarray, "key label"]:
    """Return what puts a plain mixture's components in order: means, and then variances."""
    noise = layers_of(values, structure)[0].noise
    variances = np.diagonal(noise, 0, 1, 2) if noise.ndim == 3 else noise
    keys = ((values["loc"] - encoding.center) / encoding.sd, np.log(variances / encoding.sd**2))
    return np.hstack([key[:, encoding.order] for key in keys]).T
