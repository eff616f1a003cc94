"""The one argument of the NumPyro programs and of the EM step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.arrays import static
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Values
from ppl_models.mixture.deep.layers import Layer, layers_of
from ppl_models.mixture.gaussian.kernel import Blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PlainRows:
    """The rows as given, with NaN in missing cells, and any weights and known labels (or -1)."""

    y: Float[np.ndarray, "row column"]
    weights: Float[np.ndarray, " row"] | None
    labels: Int[np.ndarray, " row"] | None
    n_labels: int = static()
    has_missing: bool = static()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MixtureData:
    """The priors and the rows. ``groups`` holds the complete rows, the incomplete ones, or both.

    ``structure`` is ``"deep"`` or a kind of covariance, and ``weight`` multiplies the likelihood.
    """

    parameters: Mapping[str, Parameter]
    groups: tuple[Blocks, ...]
    weight: Float[np.ndarray, ""]
    plain: PlainRows | None
    structure: str = static()

    @property
    def rows(self) -> PlainRows:
        """The rows as the enumerated programs read them. The engines do not carry these."""
        if self.plain is None:
            raise DataError("The enumerated program takes model.prepare(data).")
        return self.plain

    def layers(self, values: Values) -> list[Layer]:
        """Return the parameters as layers, with means measured from the blocks' origin."""
        return layers_of(values, self.structure, self.groups[0].origin)

    def split(self, count: int) -> list["MixtureData"]:
        """Divide each group's blocks equally. The parts share the arrays, and one compilation."""
        cuts = [
            np.linspace(0, np.asarray(group.used)[1], count + 1).astype(int)
            for group in self.groups
        ]
        pairs = list(zip(self.groups, cuts, strict=True))
        return [
            replace(self, groups=tuple(replace(group, used=own[i : i + 2]) for group, own in pairs))
            for i in range(count)
        ]

    def by_features(self) -> "MixtureData":
        """Return the same rows, with the complete ones read through their quadratic features."""
        groups = tuple(replace(group, quadratic=not group.has_missing) for group in self.groups)
        return replace(self, groups=groups)
