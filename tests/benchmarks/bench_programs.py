"""`ppl.infer` against NumPyro's own NUTS, on the same enumerated program. Both are first calls."""

import time

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import ppl_models as ppl
from ppl_models.inference.convergence import mixing
from tests.benchmarks.measure import Row, in_new_process, timed, vary
from tests.programs import textbook

# NumPyro runs one chain on each of two cores.
PEER_CHAINS = 2


def _ours(name, y):
    started = time.process_time()
    seconds, fit = timed(lambda: ppl.infer(getattr(textbook, name), y, k=3, progress=False))
    return mixing(fit.draws), seconds, time.process_time() - started


def _numpyro(name, y):
    """Its default float32 and warm-up. Each draw is put in order, as a user would do."""
    jax.config.update("jax_num_cpu_devices", PEER_CHAINS)
    kernel = NUTS(getattr(textbook, name))
    mcmc = MCMC(
        kernel, num_warmup=1000, num_samples=1000, num_chains=PEER_CHAINS, progress_bar=False
    )

    def run():
        mcmc.run(jax.random.key(0), y, k=3)
        return jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))

    started = time.process_time()
    seconds, draws = timed(run)
    order = draws["loc"].argsort(-1)
    for site, value in draws.items():
        if site == "transition":
            value = np.take_along_axis(value, order[..., None], -2)
        draws[site] = np.take_along_axis(value, order[:, :, None] if value.ndim > 3 else order, -1)
    # Chains that end in different modes are each given credit for their own.
    apart = [
        mixing({site: value[[i]] for site, value in draws.items()}) for i in range(PEER_CHAINS)
    ]
    together = mixing(draws)
    best = together._replace(ess=max(together.ess, sum(one.ess for one in apart)))
    return best, seconds, time.process_time() - started


def _race(work, name, y, target):
    results = [in_new_process(side, name, y)[0] for side in (_ours, _numpyro)]
    ours, peer = (mixed.ess / seconds for mixed, seconds, _ in results)
    note = "; ".join(
        f"ESS {mixed.ess:,.0f}, R-hat {mixed.r_hat:.3f}, {seconds:.1f} s, {cpu:.1f} s of CPU"
        for mixed, seconds, cpu in results
    )
    work = f"{work}, {y.size:,} rows, 3 labels, first call"
    return Row(work, "ESS/s", ours, {"NumPyro": peer}, {"NumPyro": target}, note=note)


def bench_enumerated_hmm(rng):
    n_sequences, n_steps = vary(rng, 50), vary(rng, 200)
    states = textbook.markov_chain(rng, textbook.sticky(3), n_sequences * n_steps)
    y = rng.normal(3.0 * states - 3).reshape(n_sequences, n_steps).T
    yield _race(f"A user's HMM under scan, {n_sequences} sequences", "panel_hmm", y, 5)


def bench_enumerated_mixture(rng):
    labels = rng.choice(3, vary(rng, 10_000), p=[0.3, 0.5, 0.2])
    yield _race("A user's mixture", "normal_mixture", rng.normal(4.0 * labels - 4), 3)
