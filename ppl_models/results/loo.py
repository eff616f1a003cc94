"""PSIS leave-one-out in bounded memory, with refits where importance sampling fails."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from ppl_models.core.errors import DataError, warn
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws
from ppl_models.execution.workers import check_stop, in_parallel
from ppl_models.inference import pareto
from ppl_models.results.checks import Checks
from ppl_models.results.protocol import Reportable

_BLOCK_ENTRIES = 2**23
# The number of units that are smoothed at a time, so that their draws stay in the cache.
_UNITS = 48


def _by_draws(checks: Checks, draws: Values) -> Iterator[Float[np.ndarray, "draw unit"]]:
    """Yield the pointwise log-likelihoods of all the units, a few draws at a time."""
    counted = checks.counted
    chosen = slice(None) if counted.all() else counted
    for chunk in checks.pointwise(draws):
        entries = np.hstack([chunk[name].reshape(len(chunk[name]), -1) for name in checks.scored])
        yield entries[:, chosen].astype(float, copy=False)


def _by_units(
    checks: Checks, draws: Values, n_draws: int, n_units: int
) -> Iterator[Float[np.ndarray, "draw unit"]]:
    """Yield the pointwise log-likelihoods at all the draws, a few units at a time.

    PSIS needs them so, but they are computed `_by_draws`. The transposition goes through a
    temporary file when the whole array is large.
    """
    width = max(1, _BLOCK_ENTRIES // n_draws)
    blocks = [(start, min(width, n_units - start)) for start in range(0, n_units, width)]
    with tempfile.SpooledTemporaryFile(16 * _BLOCK_ENTRIES) as spool:
        if len(blocks) > 2:
            spool.rollover()
        done = 0
        for chunk in _by_draws(checks, draws):
            for start, size in blocks:
                spool.seek(8 * (start * n_draws + done * size))
                spool.write(chunk[:, start : start + size].tobytes())
            done += len(chunk)
        spool.seek(0)
        for _, size in blocks:
            check_stop()
            yield np.frombuffer(spool.read(8 * size * n_draws)).reshape(n_draws, size)


def _smooth(block: Float[np.ndarray, "draw unit"], r_eff: float) -> Float[np.ndarray, "3 unit"]:
    """Each unit's left-out and fitted log predictive density, and its Pareto k."""

    def some(start: int) -> np.ndarray:
        check_stop()
        by_unit = np.ascontiguousarray(block[:, start : start + _UNITS].T)
        top = by_unit.max(1)
        with np.errstate(invalid="ignore"):
            scaled = np.exp(by_unit - top[:, None])
            fitted = top + np.log(scaled.mean(1))
        left_out, k = pareto.smooth(-by_unit, r_eff)
        # A unit that the parameters do not affect has no tail to fit.
        return np.stack([left_out, fitted, np.where(by_unit.min(1) >= top - 1e-9, 0, k)])

    return np.hstack(in_parallel(some, range(0, block.shape[1], _UNITS)))


def _refitted(
    checks: Checks, units: np.ndarray, held_out: Reportable, draws: Values
) -> Float[np.ndarray, " unit"]:
    """The log predictive density of these units, under draws from the fit without them."""
    scores = np.vstack([chunk[:, units] for chunk in _by_draws(checks, draws)])
    log_weights = checks.refit_log_weights(units, held_out, draws)
    return logsumexp(scores + log_weights[:, None], 0) - logsumexp(log_weights)


def _unit_labels(checks: Checks) -> dict[str, np.ndarray]:
    """The units' own labels if they lie along one axis, and otherwise their flat positions."""
    first, *others = checks.scored.values()
    if others or first.values.ndim != 1:
        return {"unit": np.flatnonzero(checks.counted)}
    return {dim: labels[checks.counted] for dim, labels in first.coords.items()}


def cross_validate(
    checks: Checks,
    draws: Values,
    r_eff: float,
    refit: Callable[[Reportable], Values] | None,
    folds: int,
) -> Any:
    """ArviZ's LOO result. Units whose k is too high are dealt into ``folds`` and refitted."""
    import xarray as xr

    from ppl_models.results.elpd import result_class

    if not checks.scored or not checks.counted.any():
        raise DataError("The program observes nothing, so there is nothing to leave out.")
    n_draws, n_units = count_draws(draws), int(checks.counted.sum())
    left_out, fitted, k = np.hstack(
        [_smooth(block, r_eff) for block in _by_units(checks, draws, n_draws, n_units)]
    )
    good_k = min(1 - 1 / np.log10(n_draws), 0.7)
    psis_k, unreliable = k.copy(), np.flatnonzero(~(k <= good_k))
    for fold in range(min(folds, len(unreliable))):
        units = unreliable[fold::folds]
        problem = checks.without(units) if refit and len(units) < n_units else None
        if refit and problem:
            left_out[units], k[units] = _refitted(checks, units, problem, refit(problem)), 0
    remaining = int((~(k <= good_k)).sum())
    if remaining:
        warn(
            f"Pareto k is above {good_k:.2f} for {remaining} of {n_units} units ({checks.unit}), "
            "so this ELPD is too optimistic. Cross-validate those units by refitting without them."
        )

    coords = _unit_labels(checks)

    def labelled(values: np.ndarray) -> xr.DataArray:
        return xr.DataArray(values, coords, list(coords))

    return result_class(checks.unit)(
        elpd=float(left_out.sum()),
        se=float(np.sqrt(n_units * left_out.var(ddof=1))),
        p=float((fitted - left_out).sum()),
        n_samples=n_draws,
        n_data_points=n_units,
        scale="log",
        warning=bool(remaining),
        good_k=good_k,
        elpd_i=labelled(left_out),
        pareto_k=labelled(k),
        influence_pareto_k=labelled(psis_k),
    )
