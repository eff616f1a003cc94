"""A fit's parameters as a table with one row per entry."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, listed, require_known, require_probability
from ppl_models.core.parameters import Layout, Values
from ppl_models.execution.mapping import pooled
from ppl_models.inference import turns
from ppl_models.inference.laplace import Approximation
from ppl_models.results import draw_table, intervals
from ppl_models.results.queries import FitQueries

if TYPE_CHECKING:
    import xarray as xr


_SAMPLE_DIMS = ("chain", "draw")

# For each parameter, which of its entries get a row.
type Chosen = dict[str, np.ndarray]


def tabulate(
    fit: FitQueries[Any],
    approximation: Approximation | None,
    var_names: str | Sequence[str] | None,
    effects: bool,
    options: dict[str, Any],
) -> Any:
    """A DataFrame, or with ``fmt="xarray"`` a Dataset. ``options`` are those of ``az.summary``."""
    options = {"round_to": "none"} | _checked(options)
    if (group := options.pop("group", "posterior")) != "posterior":
        require_known("group", group, fit.idata.children)
        return _by_arviz(fit.idata, var_names=var_names, group=group, **options)

    layout, parameters = fit.problem.layout, fit.problem.parameters
    form, coords = options.pop("fmt", "wide"), options.pop("coords", None) or {}
    available = [name for name in layout.dims if not approximation or name in approximation.draws]
    kept = _kept_labels(coords, layout)
    random = fit._random_entries
    # A parameter that is all subjects' effects comes last, and only if it is asked for.
    last = [name for name in available if name in random and random[name].all()]
    usual = [name for name in available if name not in last]
    is_asked = effects or "subject" in kept
    names = _names(var_names, options.pop("filter_vars", None), usual + last, last * (not is_asked))
    chosen = _within(kept, layout, names)
    if not effects:
        chosen |= {
            name: chosen[name] & ~random[name] for name in (chosen.keys() & random) - {*last}
        }
    if approximation:
        chosen |= {
            name: chosen[name] & parameters[name].varies for name in chosen.keys() & parameters
        }
    shared = {}
    if form != "xarray":
        shared = {name: parameters[name].shared_entries for name in chosen.keys() & parameters}
        chosen |= {name: parameters[name].without_copies(chosen[name]) for name in shared}
    entries = [
        entry
        for name, mask in chosen.items()
        for entry in layout.entries(name, mask, shared.get(name))
    ]

    table = pd.DataFrame({"estimate": _flat(fit.values, chosen)}, entries)
    if approximation and entries:
        subset = {dim: np.atleast_1d(coords[dim]) for dim in _SAMPLE_DIMS if dim in coords}
        statistics = _statistics(fit, approximation, chosen, subset, options).set_axis(entries)
        table = statistics if fit.draws is not None else pd.concat([table, statistics], axis=1)
    if form == "xarray":
        return _as_dataset(table, chosen, layout).isel(kept, missing_dims="ignore")
    return table.T if form == "long" else table


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return options
    import arviz as az

    for name in options:
        require_known(
            "option of summary:", name, list(inspect.signature(az.summary).parameters)[1:]
        )
    require_known("fmt", options.get("fmt", "wide"), ("wide", "long", "xarray"))
    require_known("filter_vars", options.get("filter_vars"), (None, "like", "regex"))
    if (prob := options.get("ci_prob")) is not None:
        if not isinstance(prob, float | np.floating):
            raise DataError(f"ci_prob must be a probability between 0 and 1, not {prob!r}.")
        require_probability("ci_prob", float(prob))
    if not isinstance(options.get("coords") or {}, Mapping):
        raise DataError("coords must map dimensions to labels, as in coords={'chain': [0, 1]}.")
    if set(np.atleast_1d(options.get("sample_dims") or _SAMPLE_DIMS)) != set(_SAMPLE_DIMS):
        raise DataError(
            "summary pools the chains and the draws, so sample_dims must name both. For one chain "
            "use coords={'chain': [0]}."
        )
    return options


def _names(
    var_names: str | Sequence[str] | None, match: str | None, names: list[str], hidden: list[str]
) -> list[str]:
    """The parameters that ``var_names`` selects; by default all but the ``hidden`` ones.

    As in ArviZ, a leading ``~`` leaves some out.
    """

    def matching(pattern: str) -> list[str]:
        if match is None or not isinstance(pattern, str):
            require_known("parameter", pattern, names)
            return [pattern]
        try:
            expression = re.compile(re.escape(pattern) if match == "like" else pattern)
        except re.error as error:
            raise DataError(f"{pattern!r} is not a regular expression: {error}.") from None
        return [name for name in names if expression.search(name)]

    patterns = [] if var_names is None else np.atleast_1d(np.array(var_names, object)).tolist()
    negated = [text for text in patterns if str(text).startswith("~") and text not in names]
    wanted = [text for text in patterns if text not in negated]
    excluded = {name for text in negated for name in matching(text[1:])}
    excluded.update(() if wanted else hidden)
    found = [name for text in wanted for name in matching(text)] if wanted else names
    if not (found := [name for name in found if name not in excluded]):
        raise DataError(f"var_names={var_names!r} selects none of {listed(names, 30)}.")
    return found


def _kept_labels(coords: Mapping[str, Any], layout: Layout) -> dict[str, np.ndarray]:
    """For each of the parameters' dimensions that ``coords`` names, which labels it asks for."""
    kept = {}
    for dim, wanted in coords.items():
        require_known("dimension", dim, [*_SAMPLE_DIMS, *layout.coords])
        if dim in layout.coords:
            labels = layout.coords[dim]
            is_one = not pd.api.types.is_list_like(wanted) or (
                isinstance(wanted, tuple) and wanted in labels
            )
            wanted = [wanted] if is_one else list(wanted)
            for label in wanted:
                require_known(f"label of {dim!r}:", label, labels)
            kept[dim] = np.array([label in wanted for label in labels])
    return kept


def _within(kept: Mapping[str, np.ndarray], layout: Layout, names: list[str]) -> Chosen:
    """The entries of these parameters whose labels are all ``kept``."""
    chosen = {name: np.ones(layout.shape(name), bool) for name in names}
    for name, mask in chosen.items():
        for axis, dim in enumerate(layout.dims[name]):
            if dim in kept:
                np.moveaxis(mask, axis, 0)[~kept[dim]] = False
    return chosen


def _flat(values: Values, chosen: Chosen) -> np.ndarray:
    return np.concatenate(
        [np.asarray(values[name])[..., mask] for name, mask in chosen.items()], -1
    )


def _as_posterior(entries: np.ndarray) -> "xr.DataTree":
    import arviz as az

    return az.from_dict({"posterior": {"entry": entries}})


def _by_arviz(data: "xr.DataTree", **options: Any) -> Any:
    import arviz as az

    try:
        with np.errstate(invalid="ignore", divide="ignore"):
            return az.summary(data, **options)
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"ArviZ cannot make this summary: {error}") from error


def _statistics(
    fit: FitQueries[Any],
    approximation: Approximation,
    chosen: Chosen,
    subset: Mapping[str, np.ndarray],
    options: dict[str, Any],
) -> pd.DataFrame:
    """ArviZ's table for the ``subset`` of the chains and draws, with circular means for angles."""

    def summarised(draws: Values, **changes: str) -> pd.DataFrame:
        # As one variable, because ArviZ does not label several in the order of their own axes.
        entries, asked = _flat(draws, chosen), options | changes
        if draw_table.can_tabulate(entries, asked):
            return draw_table.tabulate(entries, asked["kind"])
        return pd.DataFrame(_by_arviz(_as_posterior(entries), **asked))

    options = {"kind": "all" if fit.method == "nuts" else "stats"} | options
    draws = {name: approximation.draws[name] for name in chosen}
    for axis, dim in enumerate(_SAMPLE_DIMS):
        if dim in subset:
            draws = {name: _taken(value, subset[dim], axis) for name, value in draws.items()}
    table = summarised(draws)
    angles = {name: each for name, each in turns.angles_of(fit.problem).items() if name in chosen}
    if angles and "mean" in table:
        # Draws are shifted to have the circular mean, so that ArviZ rounds it like the others.
        for name, each in angles.items():
            every = draws[name].reshape(-1, *draws[name].shape[2:])
            draws[name] = draws[name] + (each.mean(every) - every.mean(0))
        table["mean"] = summarised(draws, kind="stats")["mean"]
    if fit.draws is None:
        table = _about_estimate(table, fit.values, approximation, chosen, options["round_to"])
    return table


def _about_estimate(
    table: pd.DataFrame,
    estimate: Values,
    approximation: Approximation,
    chosen: Chosen,
    round_to: int | str | None,
) -> pd.DataFrame:
    """A point fit's table: ``sd`` is the standard error, and the limits enclose the estimate."""
    middle = _rounded(_flat(estimate, chosen), round_to)
    for column in table:
        if column.endswith(("_lb", "_ub")):
            wider = np.minimum if column.endswith("_lb") else np.maximum
            table[column] = wider(table[column], middle)
        elif column == "sd" and approximation.standard_errors:
            table[column] = _rounded(_flat(approximation.standard_errors, chosen), round_to)
    if approximation.probes:
        draws = _flat(pooled(approximation.draws), chosen)
        table.loc[intervals.undetermined(_flat(approximation.probes, chosen), draws)] = np.nan
    return table


def _rounded(numbers: np.ndarray, round_to: int | str | None) -> np.ndarray:
    """``numbers`` as ArviZ rounds them, which it does only in a summary."""
    if round_to == "none":
        return numbers
    tree = _as_posterior(np.tile(numbers, (1, 2, 1)))
    return _by_arviz(tree, kind="stats", round_to=round_to)["mean"].to_numpy(float)


def _taken(draws: np.ndarray, numbers: np.ndarray, axis: int) -> np.ndarray:
    """Some chains or draws. A slice includes its end, as xarray's slices of labels do."""
    every = pd.Series(np.arange(draws.shape[axis]))
    try:
        positions = every.loc[numbers[0] if numbers.dtype == object else numbers]
    except (IndexError, KeyError, TypeError):
        positions = []
    if not np.size(positions):
        raise DataError(
            f"coords[{_SAMPLE_DIMS[axis]!r}] needs some of the numbers from 0 to {len(every) - 1}."
        )
    return draws.take(np.atleast_1d(positions), axis)


def _as_dataset(table: pd.DataFrame, chosen: Chosen, layout: Layout) -> "xr.Dataset":
    """Each parameter with its own axes, after a dimension ``summary``; NaN where it has no row."""
    from ppl_models.results import groups

    ends = np.cumsum([mask.sum() for mask in chosen.values()])[:-1]
    values = {name: np.full((table.shape[1], *mask.shape), np.nan) for name, mask in chosen.items()}
    for name, rows in zip(chosen, np.split(table.to_numpy(float), ends), strict=True):
        values[name][:, chosen[name]] = rows.T
    return groups.dataset(values, layout, ("summary",)).assign_coords(summary=list(table.columns))
