"""The sufficient statistics of a normal regression on weighted rows."""

from typing import NamedTuple

from jaxtyping import Float

from ppl_models.core.arrays import Numbers


class WeightedMoments(NamedTuple):
    """Each label's expected weighted sums of ``g g'``, ``e g'`` and ``e e'`` over the rows.

    ``e`` is the row minus the label's current mean, so nothing cancels when the data is far from
    zero. The terms ``g`` are a 1 and then any latent factors. ``square`` holds whole matrices or
    their diagonals, as the covariance does. The moments of parts of the rows add up.
    """

    gram: Float[Numbers, "label term term"]
    cross: Float[Numbers, "label column term"]
    square: Float[Numbers, "label column ..."]

    @property
    def count(self) -> Float[Numbers, " label"]:
        return self.gram[:, 0, 0]

    def minus(self, slopes: Float[Numbers, "label column term"]) -> "WeightedMoments":
        """Return the moments of ``e - slopes @ g``."""
        cross = self.cross - slopes @ self.gram
        if self.square.ndim == 2:
            square = self.square - (slopes * (self.cross + cross)).sum(-1)
        else:
            square = self.square - slopes @ self.cross.mT - cross @ slopes.mT
        return WeightedMoments(self.gram, cross, square)
