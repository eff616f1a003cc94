"""Rank-normalised R-hat and effective sample size, without the cost of importing ArviZ."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpyro import diagnostics
from scipy.special import ndtri

from ppl_models.core.parameters import Values

R_HAT_LIMIT = 1.01
ESS_PER_CHAIN = 100


class Mixing(NamedTuple):
    """The worst R-hat and bulk ESS over all entries that vary, and the parameters that
    have them.
    """

    r_hat: float
    r_hat_of: str
    ess: float
    ess_of: str
    mean_ess: float


def _normal_scores(draws: Float[np.ndarray, "chain draw entry"]) -> np.ndarray:
    pooled = draws.reshape(-1, draws.shape[-1])
    scores, n = np.empty_like(pooled, float), len(pooled)
    np.put_along_axis(
        scores, pooled.argsort(0), ndtri((np.arange(n) + 0.625) / (n + 0.25))[:, None], 0
    )
    return scores.reshape(draws.shape)


def mixing(draws: Values) -> Mixing:
    r_hats, sizes, every_size = {}, {}, []
    for name, value in draws.items():
        entries = value.reshape(*value.shape[:2], -1).astype(float)
        entries = entries[..., np.ptp(entries, (0, 1)) > 0]
        half = entries.shape[1] // 2
        if entries.size and half >= 2:
            split = np.concatenate([entries[:, :half], entries[:, -half:]])
            bulk, tails = (
                _normal_scores(split),
                _normal_scores(np.abs(split - np.median(split, (0, 1)))),
            )
            r_hats[name] = float(
                np.maximum(diagnostics.gelman_rubin(bulk), diagnostics.gelman_rubin(tails)).max()
            )
            ess = diagnostics.effective_sample_size(bulk)
            # Antithetic chains can give a negative estimate of the autocorrelation time.
            most = split[..., 0].size * np.log10(split[..., 0].size)
            every_size.append(np.where(ess > 0, np.minimum(ess, most), most))
            sizes[name] = float(every_size[-1].min())
    if not r_hats:
        return Mixing(np.inf, "every parameter", 0, "every parameter", 1)
    worst, smallest = max(r_hats, key=r_hats.__getitem__), min(sizes, key=sizes.__getitem__)
    return Mixing(
        r_hats[worst], worst, sizes[smallest], smallest, float(np.concatenate(every_size).mean())
    )
