"""Parameters, draws and data as labelled xarray objects, in the groups that ArviZ expects."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_models.core.names import distinct_names
from ppl_models.core.parameters import Layout, Values
from ppl_models.execution.mapping import pooled, take_draws
from ppl_models.execution.parts import concatenated
from ppl_models.results.checks import Variable
from ppl_models.results.on_demand import lazy_variable
from ppl_models.results.protocol import Reportable

SAMPLE_DIMS = ("chain", "draw")


def _without_slashes(name: str) -> str:
    return name.replace("/", "_per_")


def node_name(name: str) -> str:
    """Return a name that a DataTree accepts: no path, and not the name of a dimension."""
    return (
        f"{name}_"
        if name in (*SAMPLE_DIMS, "row", "step", "sequence", "", ".", "..")
        else _without_slashes(name)
    )


def _names(
    dims: Mapping[str, Iterable[str]], spell: Callable[[str], str], lead: Iterable[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Names for some variables and for their ``dims``, of which no two are the same."""
    dim_names = distinct_names((dim for own in dims.values() for dim in own), spell, lead)
    return distinct_names(dims, spell, [*lead, *dim_names.values()]), dim_names


def node_names(layout: Layout) -> dict[str, str]:
    """Each parameter's name in a DataTree: its `node_name`, unless something else has that."""
    return _names(layout.dims, node_name, SAMPLE_DIMS)[0]


def _labelled(variables: Mapping[str, Variable], arrays: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """One array for each observed variable, under names that a DataTree can hold."""
    dims = distinct_names((dim for v in variables.values() for dim in v.coords), _without_slashes)
    names = distinct_names(variables, node_name, dims.values())
    return xr.Dataset(
        {
            names[name]: array.rename({dim: dims[dim] for dim in variables[name].coords})
            for name, array in arrays.items()
        }
    )


def _coordinate(labels: tuple[Hashable, ...]) -> np.ndarray:
    index = pd.Index(labels, tupleize_cols=False)
    return np.array(labels) if index.inferred_type == "string" else index.to_numpy()


def dataset(
    values: Values, layout: Layout, lead: tuple[str, ...] = (), rename: Callable[[str], str] = str
) -> xr.Dataset:
    """Label ``values`` by the ``layout``. ``lead`` names any axes before the parameters' own."""
    names, dims = _names(layout.dims, rename, lead)
    used = dict.fromkeys(dim for name in values for dim in layout.dims[name])
    coords = {dims[dim]: _coordinate(layout.coords[dim]) for dim in used}
    variables = {
        names[name]: ((*lead, *(dims[dim] for dim in own)), values[name])
        for name, own in layout.dims.items()
        if name in values
    }
    return _numbered(xr.Dataset(variables, coords))


def _numbered(group: xr.Dataset) -> xr.Dataset:
    return group.assign_coords(
        {dim: np.arange(group.sizes[dim]) for dim in SAMPLE_DIMS if dim in group.sizes}
    )


def _observed(variables: Mapping[str, Variable]) -> xr.Dataset:
    arrays = {
        name: xr.DataArray(v.values, v.coords, list(v.coords)) for name, v in variables.items()
    }
    return _labelled(variables, arrays)


def _on_demand(
    variables: Mapping[str, Variable],
    draws: Values,
    compute: Callable[[Values, np.ndarray], Values],
    seed: int,
    dtype: type | None = None,
) -> xr.Dataset:
    """``compute(some draws, their seeds)`` for all draws, shaped like ``variables``."""
    lead, flat = next(iter(draws.values())).shape[:2], pooled(draws)
    seeds = np.random.default_rng(seed).integers(2**31, size=lead[0] * lead[1])

    def array(name: str, like: Variable) -> xr.DataArray:
        def some(chosen: np.ndarray) -> np.ndarray:
            return compute(take_draws(flat, chosen), seeds[chosen])[name]

        dims, shape = (*SAMPLE_DIMS, *like.coords), lead + like.values.shape
        return xr.DataArray(
            lazy_variable(some, dims, shape, dtype or like.values.dtype), like.coords
        )

    return _numbered(
        _labelled(variables, {name: array(name, like) for name, like in variables.items()})
    )


def _parameter_groups(problem: Reportable, draws: Values, group: str) -> dict[str, xr.Dataset]:
    constant = {name: p.fixed for name, p in problem.parameters.items() if not p.size}
    free = {name: value for name, value in draws.items() if name not in constant}
    groups = {group: dataset(free, problem.layout, SAMPLE_DIMS, node_name)}
    if constant:
        groups["constant_data"] = dataset(constant, problem.layout, (), node_name)
    return groups


def stored_groups(
    problem: Reportable, draws: Values, sample_stats: Values
) -> dict[str, xr.Dataset]:
    """Return the ArviZ groups that need no data, which are those that a file holds."""
    groups = _parameter_groups(problem, draws, "posterior")
    if sample_stats:
        groups["sample_stats"] = _numbered(
            xr.Dataset({name: (SAMPLE_DIMS, value) for name, value in sample_stats.items()})
        )
    return groups


def posterior_tree(
    problem: Reportable, checks: Any, draws: Values, sample_stats: Values, attrs: dict[str, str]
) -> xr.DataTree:
    """Everything that ArviZ's summaries, LOO, LOO-PIT and sensitivity checks read.

    Without `Checks`, the groups that hold the data are left out.
    """

    def pointwise(some: Values, _: np.ndarray) -> Values:
        return concatenated(checks.pointwise(some))

    groups = stored_groups(problem, draws, sample_stats)
    groups["posterior"].attrs.update(attrs)
    lead = next(iter(draws.values())).shape[:2]
    log_priors, names = problem.log_priors(pooled(draws)), node_names(problem.layout)
    groups["log_prior"] = _numbered(
        xr.Dataset({names[n]: (SAMPLE_DIMS, v.reshape(lead)) for n, v in log_priors.items()})
    )
    if checks and checks.scored:
        groups["log_likelihood"] = _on_demand(checks.scored, draws, pointwise, 0, float)
    if checks and checks.units:
        groups["observed_data"] = _observed(checks.units)
        groups["posterior_predictive"] = _on_demand(checks.units, draws, checks.replicate_units, 0)
    tree = xr.DataTree.from_dict(groups)
    tree.attrs.update(attrs)
    return tree


def predictive_tree(problem: Reportable, draws: Values, group: str, seed: int) -> xr.DataTree:
    """Return the draws as ``group``, the data, and data simulated afresh from each draw."""
    checks = problem.checks()
    groups = _parameter_groups(problem, draws, group)
    groups["observed_data"] = _observed(checks.rows)
    groups[f"{group}_predictive"] = _on_demand(checks.rows, draws, checks.replicate_rows, seed)
    return xr.DataTree.from_dict(groups)
