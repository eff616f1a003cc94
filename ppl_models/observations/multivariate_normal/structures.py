"""The fourteen structures of a set of covariance matrices, and the steps that fit them.

Each label's covariance is ``volume * D A D'``, where the shape ``A`` is diagonal with determinant
1, and the orientation ``D`` is orthogonal (Banfield and Raftery, 1993; Celeux and Govaert, 1995).
mclust's code has a letter for each of the three: E if it is equal for all labels, V if it varies,
and I for the identity.

The steps work on the axes ``D`` and the variances along them. Their arrays begin with the label and
may end with any batch axes, along which the structure itself may differ.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.errors import DataError, require_known

CODES = (
    *("EII", "VII", "EEI", "VEI", "EVI", "VVI"),
    *("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
ONE_COLUMN_CODES = {"E": "EEI", "V": "VVI"}
NAMES = {"full": "VVV", "tied": "EEE", "diagonal": "VVI", "diag": "VVI", "spherical": "VII"}

type Matrices = Float[Array, "label column column *batch"]
type Variances = Float[Array, "label column *batch"]
type PerLabel = Float[Array, "label *batch"]
type Flag = Bool[Numbers, "*batch"] | bool


class CovarianceCode(NamedTuple):
    """The three letters of one of the `CODES`."""

    volume: str
    shape: str
    orientation: str

    @classmethod
    def named(cls, name: object) -> "CovarianceCode":
        """Read a user's ``covariance=``."""
        require_known("covariance", name, [*NAMES, *CODES, *ONE_COLUMN_CODES])
        return cls(*(NAMES | ONE_COLUMN_CODES).get(str(name), str(name)))

    @property
    def code(self) -> str:
        return "".join(self)

    @property
    def is_diagonal(self) -> bool:
        return self.orientation == "I"

    @property
    def is_tied(self) -> bool:
        """Whether all labels have one matrix."""
        return "V" not in self

    @property
    def is_affine(self) -> bool:
        """Whether the matrices keep the structure under any linear map of the columns."""
        return self.shape == self.orientation != "I"


def require_columns(name: str, n_columns: int) -> None:
    """Refuse a code for one column if there are more."""
    if name in ONE_COLUMN_CODES and n_columns > 1:
        raise DataError(
            f"covariance={name!r} is for one column, and there are several. Use a code of "
            f"three letters, such as {name * 3!r}."
        )


def best_variances(
    squares: Variances,
    count: PerLabel,
    volume: PerLabel,
    *,
    equal_volume: Flag,
    equal_shape: Flag,
    spherical: Flag,
) -> Variances:
    """Fit the shapes given the current volumes, and then the volumes given those shapes.

    ``squares`` are the sums of squares along each label's axes, of ``count`` rows.
    """
    shape = jnp.where(equal_shape, (squares / volume[:, None]).sum(0), squares)
    log_shape = jnp.where(spherical, 0, jnp.log(jnp.maximum(shape, 1e-200)))
    shape = jnp.exp(log_shape - log_shape.mean(1, keepdims=True))
    total = (squares / shape).mean(1)
    return shape * jnp.where(equal_volume, total.sum(0) / count.sum(0), total / count)[:, None]


def _partners(size: int) -> np.ndarray:
    """A round-robin tournament, as ``[round, player]``. One who sits out is their own partner."""
    n_rounds = size - 1 + size % 2
    rounds, players = np.arange(n_rounds)[:, None], np.arange(n_rounds)
    partners = (2 * rounds - players) % n_rounds
    if size % 2:
        return partners
    return np.hstack([np.where(partners == players, n_rounds, partners), rounds])


def rotated(
    axes: Matrices, scatter: Matrices, variances: Variances, *, together: Flag
) -> tuple[Matrices, Variances]:
    """Turn each pair of axes by its best angle, given the variances along them.

    ``scatter`` is measured along the axes. If the labels turn ``together`` this is a sweep of Flury
    and Gautschi's (1986) method for common principal components, and otherwise one of Jacobi's.
    Returns the new axes and the sums of squares along them.
    """
    own = np.arange(axes.shape[1])

    def turn(state: tuple[Array, Array], other: Numbers) -> tuple[tuple[Array, Array], None]:
        axes, scatter = state
        squares, gap = scatter[:, own, own], 1 / variances[:, other] - 1 / variances
        product = scatter[:, jnp.minimum(own, other), jnp.maximum(own, other)]
        # Twice the best angle points along (u, v).
        u, v = (
            jnp.where(together, term.sum(0), term)
            for term in (gap * (squares - squares[:, other]) / 2, gap * product)
        )
        length = jnp.sqrt(u**2 + v**2) + 1e-100
        order = jnp.sign(other - own).reshape(-1, *[1] * (u.ndim - 2))
        cos = jnp.where(u >= 0, length + u, jnp.abs(v))
        sin = jnp.where(u >= 0, v, jnp.where(v == 0, order, jnp.sign(v)) * (length - u))
        cos, sin = (part * lax.rsqrt(cos**2 + sin**2) for part in (cos, sin))
        axes, scatter = (x * cos[:, None] + x[:, :, other] * sin[:, None] for x in state)
        return (axes, scatter * cos[:, :, None] + scatter[:, other] * sin[:, :, None]), None

    partners = _partners(len(own))
    if len(partners) == 1:
        (axes, scatter), _ = turn((axes, scatter), partners[0])
    else:
        (axes, scatter), _ = lax.scan(turn, (axes, scatter), partners)
    return axes, scatter[:, own, own]
