"""Numbers by which to put labels in order: the default ones, and those that ``order_by=`` names."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
from jaxtyping import Float

from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Layout

# A parameter or an observed column; or a parameter and a label along another of its axes.
type OrderBy = Hashable
# Labels are sorted by the first key, and by later ones where they tie.
type SortKeys = Float[np.ndarray, "key label"]

# Two means clearly differ if they are this many of the larger sd apart, and two sds by this ratio.
_CLEAR_MEANS, _CLEAR_SDS = 0.25, 1.2
_MOST_KEYS = 64


def rounded(keys: SortKeys) -> SortKeys:
    """Round scale-free keys, so that a later one decides between labels that nearly tie."""
    return np.round(keys, 3)


def by_mean_or_spread(
    mean: Float[np.ndarray, " label"], sd: Float[np.ndarray, " label"] | None
) -> Float[np.ndarray, " label"]:
    """Rank labels by their means, but put the narrower first where only the sds clearly differ.

    Labels that are alike in both get the same rank.
    """
    if sd is None:
        return np.unique(mean, return_inverse=True)[1].astype(float)
    ascending = np.argsort(mean)
    if (np.diff(mean[ascending]) > _CLEAR_MEANS * sd.max()).all():
        return np.argsort(ascending).astype(float)
    sd = np.maximum(sd, 1e-300)
    points = rounded(np.stack([(mean - np.median(mean)) / np.median(sd), np.log(sd)], 1))
    _, examples, kind = np.unique(points, axis=0, return_index=True, return_inverse=True)

    def goes_after(wide: int, narrow: int) -> bool:
        gap = abs(mean[wide] - mean[narrow]) / sd[wide]
        return gap < _CLEAR_MEANS and sd[wide] > _CLEAR_SDS * sd[narrow]

    order: list[int] = []
    for i, label in enumerate(examples.tolist()):
        place = len(order)
        while place and goes_after(int(examples[order[place - 1]]), label):
            place -= 1
        order.insert(place, i)
    return np.argsort(order)[kind].astype(float)


def require_order(
    order_by: OrderBy, parameters: Collection[str], columns: Collection[Hashable] = ()
) -> None:
    """Refuse an ``order_by`` that names none of these parameters and columns."""
    if isinstance(order_by, tuple) and len(order_by) == 2 and order_by not in columns:
        require_known("parameter for order_by:", order_by[0], list(parameters))
    elif order_by is not None:
        require_known("name for order_by:", order_by, [*parameters, *columns])


def require_entry(order_by: OrderBy, layout: Layout, label_dims: Sequence[str]) -> None:
    """Refuse an entry that its parameter lacks. Only the data says which there are."""
    if not isinstance(order_by, tuple) or order_by[0] not in layout.dims:
        return
    name, entry = order_by
    others = [dim for dim in layout.dims[name] if dim not in label_dims]
    if not others:
        raise DataError(f"{name!r} has no columns or terms to choose from. Use order_by={name!r}.")
    entries = dict.fromkeys(label for dim in others for label in layout.coords[dim])
    require_known(f"entry of {name!r} for order_by:", entry, entries)


def parameter_of(order_by: OrderBy) -> str:
    """The parameter in an ``order_by`` that names no column."""
    return str(order_by[0] if isinstance(order_by, tuple) else order_by)


def by_entries(
    order_by: OrderBy, layout: Layout, label_dims: Sequence[str], value: np.ndarray
) -> SortKeys:
    """Rank labels by their entries of the parameter's ``value``, or by the one that is named.

    Where two axes run over the labels, a label's entry is its diagonal one less its row's mean.
    """
    name = parameter_of(order_by)
    dims = list(layout.dims[name])
    if isinstance(order_by, tuple):
        for dim in [d for d in dims if d not in label_dims and order_by[1] in layout.coords[d]]:
            value = np.take(value, layout.coords[dim].index(order_by[1]), dims.index(dim))
            dims.remove(dim)
    axes = [i for i, dim in enumerate(dims) if dim in label_dims]
    value = np.moveaxis(value, axes, range(len(axes)))
    if len(axes) == 2:
        value = np.einsum("kk...->k...", value) - value.mean(1)
    keys = value.reshape(len(value), -1).T[:_MOST_KEYS]
    return np.array([np.unique(key, return_inverse=True)[1] for key in keys], float)
