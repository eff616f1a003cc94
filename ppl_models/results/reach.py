"""Count the parameters that the data has no bearing on, which AIC and BIC must not pay for."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.parameters import Parameter, Simplex, Values
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.core.parameters.shared import Shared
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances
from ppl_models.regression.coefficients import Coefficients
from ppl_models.regression.shared import SharedTerms


def seen_together(seen: Bool[np.ndarray, "column row"]) -> Float[np.ndarray, "column column"]:
    """Positive for each pair of columns that some row has both of."""
    if seen.all(0).any():
        return np.ones((len(seen), len(seen)))
    present = seen.astype(np.float32)
    return present @ present.T


def gram(design: Float[np.ndarray, "row term"]) -> Float[np.ndarray, "term term"]:
    """Return the Gram matrix of a design, which adds up over parts of its rows."""
    return design.T @ design


def independent_terms(gram: Float[np.ndarray, "term term"]) -> Bool[np.ndarray, " term"]:
    """The terms of a design that are not combinations of those before them."""
    left, kept = gram.astype(float), np.zeros(len(gram), bool)
    for i in range(len(gram)):
        kept[i] = left[i, i] > 1e-11 * gram[i, i]
        if kept[i]:
            left -= np.outer(left[i], left[i] / left[i, i])
    return kept


def _n_free_among(parameter: Parameter, mask: np.ndarray) -> int:
    if isinstance(parameter, Shared):
        return _n_free_among(parameter.one, mask.any(parameter.axis, keepdims=True))
    if isinstance(parameter, SharedTerms):
        return _n_free_among(parameter.counted, np.where(parameter.is_shared, mask.any(0), mask))
    free = parameter.varies & mask
    if isinstance(parameter, StructuredCovariances):
        # The labels and the columns inform each other's entries.
        return parameter.size * bool(free.any())
    if isinstance(parameter, Covariances):
        return int(np.tril(free).sum())
    # Entries that sum to a constant have one degree of freedom fewer than their number.
    tied = free if isinstance(parameter, Simplex) else np.zeros(1, bool)
    if isinstance(parameter, Coefficients):
        tied = free & parameter.balanced
    return int(free.sum() - tied.any(-1).sum())


def n_unreached(parameters: Mapping[str, Parameter], reached: Values) -> int:
    """Count the free coordinates outside the masks. A parameter without a mask has none."""
    return sum(
        parameters[name].size - _n_free_among(parameters[name], mask)
        for name, mask in reached.items()
        if not mask.all()
    )
