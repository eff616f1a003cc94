"""Gaussian and deep Gaussian mixtures, through the public calls."""

import resource
import warnings

import numpy as np

import ppl_models as ppl
from tests.benchmarks.hmm_peers import smallest_ess
from tests.benchmarks.measure import Row, in_new_process, race, timed, vary

warnings.simplefilter("ignore", ppl.FitWarning)


def clusters(rng, n_rows, n_columns, n_components):
    """Overlapping clusters and their centres, made without JAX so that a first call is one."""
    centres = rng.normal(0, 4 / n_columns**0.5, (n_components, n_columns))
    centres[:, 0] = 3 * np.arange(n_components)
    return centres[rng.integers(n_components, size=n_rows)] + rng.normal(
        size=(n_rows, n_columns)
    ), centres


def _our_em(y, start, n_iter):
    model = ppl.GaussianMixture(len(start["weights"]), priors="flat")
    return lambda: model.fit(y, init=start, max_iter=n_iter, tol=0)


def _first_em(y, start, n_iter):
    return timed(_our_em(y, start, n_iter))[0]


def _their_em(y, start, n_iter):
    from sklearn.mixture import GaussianMixture

    model = GaussianMixture(
        len(start["weights"]),
        max_iter=n_iter,
        tol=0,
        reg_covar=0,
        init_params="random_from_data",
        weights_init=start["weights"],
        means_init=start["loc"],
        precisions_init=np.linalg.inv(start["covariance"]),
    )

    def call():
        with warnings.catch_warnings(action="ignore"):
            return model.fit(y)

    return call


def _em_row(rng, n_rows, n_columns, n_components, n_iter, target):
    """The whole call, reading the data included, divided by its iterations."""
    y, centres = clusters(rng, vary(rng, n_rows), n_columns, n_components)
    start = {
        "weights": np.full(n_components, 1 / n_components),
        "loc": centres + rng.normal(0, 0.5, centres.shape),
        "covariance": np.tile(2 * np.eye(n_columns), (n_components, 1, 1)),
    }
    means = {}
    ours, theirs = _our_em(y, start, n_iter), _their_em(y, start, n_iter)
    calls = {
        "ours": lambda: means.update(ours=ours().values["loc"]),
        "scikit-learn": lambda: means.update(theirs=theirs().means_),
    }
    times = {name: 1000 * seconds / n_iter for name, seconds in race(calls, 3).items()}
    first, peak = in_new_process(_first_em, y, start, n_iter)
    gap = np.abs(means["ours"] - means["theirs"]).max()
    return Row(
        f"Mixture EM iteration, {len(y):,} x {n_columns}, {n_components} full covariances",
        "ms",
        times.pop("ours"),
        times,
        {"scikit-learn": target},
        note=f"{n_iter} iterations; first call {first:.1f} s, {peak:.0f} MB; "
        f"means within {gap:.0e}",
    )


def bench_em_narrow(rng):
    yield _em_row(rng, 100_000, 10, 12, 30, 12)
    yield _em_row(rng, 100_000, 2, 5, 50, 12)


def bench_em_wide(rng):
    yield _em_row(rng, 20_000, 64, 10, 20, 4)


def _our_nuts(y, n_components, chains, seed):
    model = ppl.GaussianMixture(n_components)
    runs = [timed(lambda i=i: model.fit(y, "nuts", chains=chains, seed=seed + i)) for i in range(2)]
    return [smallest_ess(fit.draws) / seconds for seconds, fit in runs]


def _enumerated_nuts(y, centres, chains, seed):
    """A device per chain, started at the true centres, so that labels do not switch."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.set_host_device_count(chains)
    numpyro.enable_x64()
    count, size = centres.shape

    def program(y):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(count)))
        with numpyro.plate("component", count):
            loc = numpyro.sample("loc", dist.Normal(y.mean(0), 2.5 * y.std(0)).to_event(1))
            scale = numpyro.sample("scale", dist.HalfNormal(y.std(0)).to_event(1))
            correlation = numpyro.sample("correlation", dist.LKJCholesky(size))
        roots = scale[..., None] * correlation
        with numpyro.plate("row", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.MultivariateNormal(loc[z], scale_tril=roots[z]), obs=y)

    def run():
        start = {
            "weights": np.full(count, 1 / count),
            "loc": centres,
            "scale": np.ones_like(centres),
            "correlation": np.tile(np.eye(size), (count, 1, 1)),
        }
        kernel = NUTS(program, init_strategy=init_to_value(values=jax.device_put(start)))
        mcmc = MCMC(
            kernel, num_warmup=1000, num_samples=1000, num_chains=chains, progress_bar=False
        )
        mcmc.run(jax.random.key(seed), jnp.asarray(y))
        return jax.block_until_ready(mcmc.get_samples(group_by_chain=True))

    seconds, draws = timed(run)
    lower = np.tril_indices(size, -1)
    return smallest_ess(draws | {"correlation": draws["correlation"][..., *lower]}) / seconds


def _nuts_row(rng, chains):
    (y, centres), seed = clusters(rng, vary(rng, 10_000), 4, 3), int(rng.integers(2**30))
    (first, repeat), peak = in_new_process(_our_nuts, y, 3, chains, seed)
    return Row(
        f"Mixture NUTS, {len(y):,} x 4, 3 full covariances, {chains} x 1,000 draws, first call",
        "ESS/s",
        first,
        {"enumerated NumPyro": in_new_process(_enumerated_nuts, y, centres, chains, seed)[0]},
        {"fastest": 8},
        note=f"repeat call {repeat:,.0f} ESS/s; {peak:.0f} MB",
    )


def bench_nuts_two_chains(rng):
    yield _nuts_row(rng, 2)


def _default_deep_fit(seed):
    """The rows are made in parts, and the peak is read before scoring, so that it is the fit's."""
    truth = ppl.datasets.simulate_deep_clusters(1, 20, (4, 3), (4, 2), seed=seed).truth
    y = np.empty((1_000_000, 20))
    for i, part in enumerate(np.split(y, 50)):
        part[:] = truth.simulate(len(part), seed=i)
    seconds, fit = timed(lambda: ppl.DeepGaussianMixture((4, 3), (4, 2)).fit(y))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    gain = fit.log_likelihood - sum(truth.score(part) for part in np.split(y, 50))
    return seconds, peak, fit.converged, gain


def bench_million_rows(rng):
    (seconds, peak, converged, gain), _ = in_new_process(
        _default_deep_fit, int(rng.integers(2**31))
    )
    yield Row(
        "Deep mixture default EM fit, a million rows x 20, 12 paths",
        "MB",
        peak,
        {},
        limit=1000,
        note=f"first call {seconds:.0f} s, converged: {converged}; "
        f"log-likelihood {gain:+.0f} on the truth's",
    )


def bench_scaling(rng):
    def fit(n_rows, n_columns):
        simulated = ppl.datasets.simulate_deep_clusters(n_rows, n_columns, (3, 2), (5, 2))
        return lambda: simulated.truth.model.fit(simulated.data, n_starts=1, max_iter=30, tol=0)

    n_rows, n_columns = vary(rng, 3000), vary(rng, 50)
    shapes = {
        "small": (n_rows, n_columns),
        "columns": (n_rows, 10 * n_columns),
        "rows": (10 * n_rows, n_columns),
    }
    times = race({name: fit(*shape) for name, shape in shapes.items()}, 3)
    for name in ("columns", "rows"):
        yield Row(
            f"Deep mixture EM, 5 factors, ten times the {name} of {n_rows:,} x {n_columns}",
            "x the time",
            times[name] / times["small"],
            {},
            limit=12,
            note=f"one start and 30 iterations in {times[name]:.2f} s",
        )
