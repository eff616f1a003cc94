"""The M-step of covariances with a structure, under a flat or a conjugate prior."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.observations.multivariate_normal import structures
from ppl_models.observations.multivariate_normal.spectra import Spectrum, along
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances

# The current value counts as so many rows, which keeps it for a label that has no others.
ANCHOR = 1e-10
# The most cycles that are spent on finding the best value that respects the floor.
_FLOOR_CYCLES = 40


def maximise_structured(
    count: Float[Array, " label"],
    scatter: Float[Array, "label column ..."],
    value: Array,
    parameter: StructuredCovariances,
    cycles: Array | int,
) -> Array:
    """Return better covariances, given each label's count and its scatter about its mean.

    A cycle updates the orientations, the shapes and the volumes in turn. If a column's variance
    then lies below its floor, further cycles add that constraint's Lagrange multiplier to the
    column's sum of squares, and scale the multiplier by how far the variance is from the floor.
    """
    if not parameter.size:
        return value
    structure, current = parameter.structure, parameter.decompose(value)
    prior_count, prior_scatter = parameter.prior_rows(value)
    count, scatter = count + prior_count + ANCHOR, scatter + prior_scatter + ANCHOR * value
    needs_cycles = structure.code in ("VEI", "VEE", "EVE", "VVE", "VEV")
    n_plain = cycles if needs_cycles else 1
    type State = tuple[Array, Spectrum, Array]

    def cycle(state: State) -> State:
        done, spectrum, multipliers = state
        framed = parameter.in_frame(scatter + parameter.from_variances(multipliers))
        spectrum = _cycle(structure, count, framed, spectrum)
        ratio = parameter.floor * parameter.precisions(spectrum)
        restart = (done + 1 == n_plain) & ~(ratio <= 1).all()
        return (
            done + 1,
            _either(restart, current, spectrum),
            jnp.where(restart, count[:, None] * parameter.floor, multipliers * ratio.clip(0, 4)),
        )

    _, best, multipliers = lax.while_loop(
        lambda state: (state[0] < n_plain) | (state[0] < n_plain + _FLOOR_CYCLES) & state[2].any(),
        cycle,
        (jnp.asarray(0), current, jnp.zeros(value.shape[:2])),
    )
    best, framed = parameter.above_floor(best), parameter.in_frame(scatter)
    is_better = ~multipliers.any() | (_loss(count, framed, best) <= _loss(count, framed, current))
    return jnp.where(is_better, parameter.compose(best), value)


def _either(condition: Array, first: Spectrum, second: Spectrum) -> Spectrum:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _cycle(
    structure: structures.CovarianceCode, count: Array, scatter: Array, spectrum: Spectrum
) -> Spectrum:
    axes, variances = spectrum
    volume = jnp.exp(jnp.log(variances).mean(1))
    if axes is None:
        squares = scatter
    elif structure.orientation == "V" or structure.is_affine:
        pooled = (scatter / volume[:, None, None]).sum(0, keepdims=True)
        axes = jnp.linalg.eigh(scatter if structure.orientation == "V" else pooled)[1]
        squares = along(axes, scatter)
    else:
        turned = axes.mT @ scatter @ axes
        each = jnp.broadcast_to(axes, scatter.shape)
        each, squares = structures.rotated(each, turned, variances, together=True)
        axes = each[:1]
    variances = structures.best_variances(
        jnp.maximum(squares, 1e-100),
        count,
        volume,
        equal_volume=structure.volume == "E",
        equal_shape=structure.shape == "E",
        spherical=structure.shape == "I",
    )
    return Spectrum(axes, variances)


def _loss(count: Array, scatter: Array, spectrum: Spectrum) -> Array:
    """Minus twice the log-likelihood of centred rows, up to a constant."""
    axes, variances = spectrum
    squares = scatter if axes is None else along(axes, scatter)
    return (count[:, None] * jnp.log(variances) + squares / variances).sum()
