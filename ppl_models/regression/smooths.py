"""Which coefficients of a regression belong to its smooths, and the sds that penalise them."""

import numpy as np
import numpyro.distributions as dist

from ppl_models.core.arrays import Numbers
from ppl_models.core.errors import DataError, require_room
from ppl_models.core.parameters import Choices, Elementwise, Parameter
from ppl_models.core.parameters.smoothness import Smoothness
from ppl_models.regression.formulas import Design

MAX_COEFFICIENTS = 1200


def smoothness(
    name: str,
    choices: Choices,
    unit: Numbers,
    design: Design,
    coef: str,
    coefficients: Parameter,
    term_axis: int,
) -> Smoothness:
    """The sds ``[..., smooth]`` of the basis coefficients in ``coefficients``.

    ``unit`` is the size of the predictor's values. Coefficients may be fixed, shared by labels or
    sum to zero over outcomes, so what each coordinate moves is read off the parameter itself.
    """
    remedy = "Use fewer labels or smooths, or a smaller k in s(x, k=)."
    require_room(f"The entries of {coef!r}", coefficients.size, MAX_COEFFICIENTS, remedy)
    shape, size = choices.layout.shape(name), coefficients.size
    moved = coefficients.constrain(np.eye(size)) - coefficients.constrain(np.zeros(size))
    membership = np.equal.outer(np.array(design.sources), np.array(design.smooths))
    squares = np.moveaxis(moved, 1 + term_axis, -1) ** 2 @ membership
    # Outcomes that sum to zero have one sd between them.
    squares = squares.sum(-2) if squares.ndim > 1 + len(shape) else squares
    squares = squares.reshape(size, np.prod(shape))
    positions = np.flatnonzero(squares.any(1))
    moves = squares[positions] > 0
    owners, leaders = moves.argmax(1), np.arange(np.prod(shape))
    coordinates, followers = np.nonzero(moves)
    leaders[followers] = owners[coordinates]

    fixed, unit = choices.fixed_entries(name), np.asarray(unit, float)[..., None]
    if not np.array_equal(fixed.ravel(), fixed.ravel()[leaders], equal_nan=True):
        raise DataError(f"fixed[{name!r}] must be the same for labels that share a smooth.")
    sds = Elementwise.build(
        name,
        choices.prior(name),
        np.where(moves.any(0).reshape(shape), fixed, 0),
        dist.Exponential(1 / unit, validate_args=False),
        spread=unit,
        domain=(-1e-300, np.inf),
        floor=0,
    )
    widths = squares[positions, owners] ** -0.5
    built = Smoothness.of(
        sds,
        coef=coef,
        entries=moved[positions].any(0),
        positions=positions,
        owners=owners,
        widths=widths,
        leaders=leaders,
    )
    if flaw := built.flaw(built.fixed):
        raise DataError(f"fixed[{name!r}] {flaw}.")
    return built
