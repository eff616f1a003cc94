"""Rank-normalised R-hat and effective sample size, without the cost of importing ArviZ."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.fft import next_fast_len
from scipy.special import ndtri

from ppl_models.core.parameters import Values

R_HAT_LIMIT = 1.01
ESS_PER_CHAIN = 100
# Fewer draws in a chain seldom meet the limit on R-hat, so such a run is never lengthened.
FEWEST_DRAWS = 500


class Mixing(NamedTuple):
    """The worst R-hat and bulk ESS among the entries that vary, and whose they are."""

    r_hat: float
    r_hat_of: str
    ess: float
    ess_of: str
    mean_ess: float


def _normal_scores(draws: Float[np.ndarray, "entry chain draw"]) -> np.ndarray:
    """The normal quantile of each draw's rank among its entry's; ties share their average rank."""
    pooled = draws.reshape(len(draws), -1)
    n, order = pooled.shape[1], pooled.argsort(1)
    ordered = np.take_along_axis(pooled, order, 1)
    by_half_rank = ndtri((np.arange(2 * n - 1) / 2 + 0.625) / (n + 0.25))
    in_order = np.tile(by_half_rank[::2], len(pooled))

    # Only the runs of equal draws are visited, which for continuous draws are few.
    equals_next = np.pad(ordered[:, 1:] == ordered[:, :-1], ((0, 0), (0, 1))).ravel()
    first, last = np.flatnonzero(np.diff(equals_next, prepend=False)).reshape(-1, 2).T
    shared = by_half_rank[first % n + last % n]
    in_order[equals_next], in_order[last] = np.repeat(shared, last - first), shared

    scores = np.empty(pooled.shape)
    np.put_along_axis(scores, order, in_order.reshape(pooled.shape), 1)
    return scores.reshape(draws.shape)


def _variances(scores: Float[np.ndarray, "entry chain draw"]) -> tuple[np.ndarray, np.ndarray]:
    """The mean variance within a chain, and the estimate of the posterior's from all chains."""
    length, within = scores.shape[-1], scores.var(-1, ddof=1).mean(-1)
    return within, within * (length - 1) / length + scores.mean(-1).var(-1, ddof=1)


def _r_hat(scores: Float[np.ndarray, "entry chain draw"]) -> Float[np.ndarray, " entry"]:
    """NaN where all scores are equal, and infinite where each chain keeps a value of its own."""
    within, overall = _variances(scores)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(overall / within)


def effective_size(scores: Float[np.ndarray, "entry chain draw"]) -> Float[np.ndarray, " entry"]:
    """Estimate the effective sample size by Geyer's initial monotone sequence.

    NumPyro's estimate is NaN if one chain is constant, as that of a rare event may be.
    """
    length, total = scores.shape[-1], scores[0].size
    padded = next_fast_len(2 * length)
    spectrum = np.fft.rfft(scores - scores.mean(-1, keepdims=True), padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    n_pairs = max((length - 1) // 2, 1)
    covariances = np.fft.irfft(power, padded)[:, : 2 * n_pairs] / length
    within, overall = _variances(scores)
    is_constant = overall == 0
    correlations = 1 - (within[:, None] - covariances) / (overall + is_constant)[:, None]
    correlations[:, 0] = 1
    even, pairs = correlations[:, ::2], correlations[:, ::2] + correlations[:, 1::2]
    counted = np.logical_and.accumulate(pairs > 0, 1) & (np.arange(n_pairs) < n_pairs - 1)
    end = np.arange(len(pairs)), counted.sum(1)
    remainder = np.where(pairs[end] >= 0, even[end], np.maximum(even[end], 0))
    time = 2 * (np.minimum.accumulate(pairs, 1) * counted).sum(1) - 1 + remainder
    # Antithetic chains can give a negative estimate of the autocorrelation time.
    return total / np.where(is_constant, 1, np.maximum(time, 1 / np.log10(total)))


def split_chains(
    draws: Float[np.ndarray, "entry chain draw"],
) -> Float[np.ndarray, "entry half_chain half_draw"]:
    """Each half of a chain as a chain of its own, so that a trend shows as disagreement."""
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], 1, dtype=float)


def r_hat_and_bulk_size(
    split: Float[np.ndarray, "entry half_chain half_draw"],
) -> tuple[Float[np.ndarray, " entry"], Float[np.ndarray, " entry"]]:
    """The rank-normalised R-hat and effective sample size of entries that vary."""
    with np.errstate(invalid="ignore"):
        folded = np.abs(split - np.median(split, (1, 2), keepdims=True))
    # Infinite draws are at no distance from an infinite median.
    folded[np.isnan(folded)] = 0
    bulk = _normal_scores(split)
    return np.fmax(_r_hat(bulk), _r_hat(_normal_scores(folded))), effective_size(bulk)


def mixing(draws: Values) -> Mixing:
    """Measure ``[chain, draw, ...]`` draws as ArviZ does. Entries with a NaN are skipped."""
    r_hats, sizes, every_size = {}, {}, []
    for name, value in draws.items():
        if value.shape[1] < 4 or not value.size:
            continue
        split = split_chains(np.moveaxis(value.reshape(*value.shape[:2], -1), -1, 0))
        split = np.ascontiguousarray(split[split.max((1, 2)) > split.min((1, 2))])
        if split.size:
            r_hat, size = r_hat_and_bulk_size(split)
            r_hats[name], sizes[name] = float(r_hat.max()), float(size.min())
            every_size.append(size)
    if not r_hats:
        return Mixing(np.inf, "every parameter", 0, "every parameter", 1)
    worst, smallest = max(r_hats, key=r_hats.__getitem__), min(sizes, key=sizes.__getitem__)
    return Mixing(
        r_hats[worst], worst, sizes[smallest], smallest, float(np.concatenate(every_size).mean())
    )
