"""ArviZ's default summary of draws, for all entries at once and without importing ArviZ.

That import takes longer than many fits. Other options, and unusual draws, are left to ArviZ.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.inference import convergence

# ArviZ takes draws that differ by less than this to be constant.
_LEAST_RANGE = 1e-7
# The most draws that are summarised at a time, which bounds the memory of their transforms.
_MOST_DRAWS = 2**19


def can_tabulate(draws: Float[np.ndarray, "chain draw entry"], options: Mapping[str, str]) -> bool:
    """Whether `tabulate` gives what ``az.summary`` does with these ``options``."""
    from arviz_base import rcParams

    return (
        options in ({"kind": "all", "round_to": "none"}, {"kind": "stats", "round_to": "none"})
        and rcParams["stats.ci_kind"] == "eti"
        and draws.dtype == np.float64
        and (options["kind"] == "stats" or (len(draws) > 1 and draws.shape[1] >= 20))
        and bool((np.abs(draws) < 1e50).all())
        and (options["kind"] == "stats" or bool((np.ptp(draws, (0, 1)) > _LEAST_RANGE).all()))
    )


def tabulate(draws: Float[np.ndarray, "chain draw entry"], kind: str) -> pd.DataFrame:
    """Each entry's mean, sd and interval; and if ``kind`` is "all", how well its chains mixed."""
    from arviz_base import rcParams

    prob = rcParams["stats.ci_prob"]

    def rows(part: Float[np.ndarray, "chain draw entry"]) -> pd.DataFrame:
        by_entry = np.ascontiguousarray(np.moveaxis(part, -1, 0))
        pooled, name = by_entry.reshape(len(by_entry), -1), f"eti{int(prob * 100)}"
        lower, upper = np.quantile(pooled, [(1 - prob) / 2, (1 + prob) / 2], 1)
        columns = {"mean": pooled.mean(1), "sd": pooled.std(1, ddof=1)}
        columns |= {f"{name}_lb": lower, f"{name}_ub": upper}
        return pd.DataFrame(columns | (_diagnostics(by_entry, prob) if kind == "all" else {}))

    n_parts = min(-(-draws.size // _MOST_DRAWS), draws.shape[-1])
    return pd.concat(map(rows, np.array_split(draws, n_parts, -1)), ignore_index=True)


def _diagnostics(
    draws: Float[np.ndarray, "entry chain draw"], prob: float
) -> dict[str, Float[np.ndarray, " entry"]]:
    """The effective sizes, R-hat and Monte Carlo errors of Vehtari and others (2021)."""

    def effective_size(values: np.ndarray) -> np.ndarray:
        return convergence.effective_size(convergence.split_chains(values))

    axes = 1, 2
    r_hat, bulk = convergence.r_hat_and_bulk_size(convergence.split_chains(draws))
    quantiles = np.quantile(draws, [1 - prob, prob], axes, keepdims=True)
    squares = (draws - draws.mean(axes, keepdims=True)) ** 2
    error_of_variance = np.sqrt(squares.var(axes) / effective_size(squares))
    return {
        "ess_bulk": bulk,
        "ess_tail": np.minimum(*(effective_size(draws <= each) for each in quantiles)),
        "r_hat": r_hat,
        "mcse_mean": draws.std(axes, ddof=1) / np.sqrt(effective_size(draws)),
        "mcse_sd": error_of_variance / np.sqrt(squares.mean(axes)) / 2,
    }
