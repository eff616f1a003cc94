"""Other programs' ways to fit a Gaussian hidden Markov model, at their best settings."""

import importlib.util
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.measure import timed


def installed(name):
    return importlib.util.find_spec(name) is not None


def hmmlearn_model(start, n_iter=1):
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    model = GaussianHMM(
        len(start["initial"]),
        n_iter=n_iter,
        tol=-np.inf,
        init_params="",
        implementation="scaling",
        covars_prior=0,
    )
    model.startprob_, model.transmat_ = start["initial"], start["transition"]
    model.means_, model.covars_ = start["y_loc"][:, None], start["y_scale"][:, None] ** 2
    return model


def hmmlearn_em(y, start, n_iter):
    if not installed("hmmlearn"):
        return None
    return lambda: hmmlearn_model(start, n_iter).fit(y.reshape(-1, 1), [y.shape[1]] * len(y))


def hmmlearn_full_em(y, chain, means, covariances, n_iter):
    """EM with a full covariance matrix for each state. The call gives its last log-likelihood."""
    if not installed("hmmlearn"):
        return None

    def call():
        model = hmmlearn_model(chain | {"y_loc": means[:, 0], "y_scale": np.ones(len(means))})
        model = type(model)(**model.get_params() | {"covariance_type": "full", "n_iter": n_iter})
        model.startprob_, model.transmat_ = chain["initial"], chain["transition"]
        model.means_, model.covars_ = means, covariances
        return model.fit(y).monitor_.history[-1]

    return call


def dynamax_em(y, start, n_iter):
    """Its E- and M-steps in one compiled loop: ``fit_em`` itself would compile on every call."""
    if not installed("dynamax"):
        return None
    import jax
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    with jax.enable_x64(True):
        model = DiagonalGaussianHMM(len(start["initial"]), 1)
        params, props = model.initialize(
            initial_probs=start["initial"],
            transition_matrix=start["transition"],
            emission_means=start["y_loc"][:, None],
            emission_scale_diags=start["y_scale"][:, None],
        )
        state = model.initialize_m_step_state(params, props)

    @jax.jit
    def run(params, y):
        def step(_, params):
            statistics, _ = jax.vmap(lambda sequence: model.e_step(params, sequence))(y)
            return model.m_step(params, props, statistics, state)[0]

        return jax.lax.fori_loop(0, n_iter, step, params)

    def call():
        with jax.enable_x64(True):
            return jax.block_until_ready(run(params, y[..., None]))

    return call


def smallest_ess(draws):
    import arviz as az

    ess = az.ess(
        az.from_dict({"posterior": {name: np.asarray(value) for name, value in draws.items()}})
    )
    return min(float(values.min()) for values in ess.data_vars.values())


def enumerated_nuts(y, n_states, seed):
    """Two chains on two devices, with ordered means started near the truth. Call in a new
    process.
    """
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro.contrib.control_flow import scan
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.set_host_device_count(2)
    numpyro.enable_x64()

    def program(y):
        ones = jnp.ones(n_states)
        initial = numpyro.sample("initial", dist.Dirichlet(ones))
        transition = numpyro.sample(
            "transition", dist.Dirichlet(ones).expand([n_states]).to_event(1)
        )
        loc = numpyro.sample(
            "loc", dist.ImproperUniform(dist.constraints.ordered_vector, (), (n_states,))
        )
        numpyro.factor("loc_prior", dist.Normal(y.mean(), 2.5 * y.std()).log_prob(loc).sum())
        scale = numpyro.sample("scale", dist.Gamma(2 * ones, 2 / y.std()).to_event(1))
        moves = jnp.vstack([transition, initial])

        def step(previous, observed):
            with numpyro.plate("sequence", y.shape[0], dim=-1):
                state = numpyro.sample(
                    "state", dist.Categorical(moves[previous]), infer={"enumerate": "parallel"}
                )
                numpyro.sample(
                    "y",
                    dist.Normal(jnp.asarray(loc)[state], jnp.asarray(scale)[state]),
                    obs=observed,
                )
            return state, None

        scan(step, jnp.full(y.shape[0], n_states), y.T)

    def run():
        start = init_to_value(
            values={
                "loc": np.quantile(y, (np.arange(n_states) + 0.5) / n_states),
                "scale": np.ones(n_states),
            }
        )
        mcmc = MCMC(
            NUTS(program, init_strategy=start),
            num_warmup=1000,
            num_samples=1000,
            num_chains=2,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(seed), jnp.asarray(y))
        return jax.block_until_ready(mcmc.get_samples(group_by_chain=True))

    seconds, draws = timed(run)
    return smallest_ess(draws) / seconds


STAN = """
data { int S; int T; int K; array[S] row_vector[T] y; real center; real spread; }
parameters {
  simplex[K] initial; array[K] simplex[K] transition; ordered[K] loc; vector<lower=0>[K] scale;
}
model {
  matrix[K, K] moves;
  for (k in 1:K) moves[k] = transition[k]';
  loc ~ normal(center, 2.5 * spread);
  scale ~ gamma(2, 2 / spread);
  for (s in 1:S) {
    matrix[K, T] density;
    for (k in 1:K) density[k] = -0.5 * square((y[s] - loc[k]) / scale[k]) - log(scale[k]);
    target += hmm_marginal(density, moves, initial);
  }
}
"""


def stan_nuts(y, n_states, seed):
    """Needs the variable CMDSTAN. Building the program is not counted."""
    if not (installed("cmdstanpy") and "CMDSTAN" in os.environ):
        return None
    import cmdstanpy

    cmdstanpy.disable_logging()
    source = Path(tempfile.gettempdir()) / "ppl_models_benchmark_hmm.stan"
    if not source.exists() or source.read_text(encoding="utf-8") != STAN:
        source.write_text(STAN, encoding="utf-8")
    model = cmdstanpy.CmdStanModel(stan_file=source)
    data = {
        "S": len(y),
        "T": y.shape[1],
        "K": n_states,
        "y": y,
        "center": y.mean(),
        "spread": y.std(),
    }
    start = {
        "loc": np.quantile(y, (np.arange(n_states) + 0.5) / n_states),
        "scale": np.ones(n_states),
    }
    seconds, fit = timed(
        lambda: model.sample(
            data, chains=2, parallel_chains=2, seed=seed, inits=start, show_progress=False
        )
    )
    return (
        smallest_ess(
            {name: value.reshape(2, 1000, -1) for name, value in fit.stan_variables().items()}
        )
        / seconds
    )


DEPMIX = """
suppressMessages(library(depmixS4))
d <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
for (name in c("sex", "birthyr", "age")) d[[name]] <- as.numeric(scale(d[[name]]))
model <- depmix(state ~ 1, d, 3, transition = ~ sex + birthyr + age, prior = ~ sex + birthyr,
                family = multinomial("identity"), initdata = d[d$sequence_order == 1, ],
                ntimes = rle(d$sequence_id)$lengths)
seconds <- sapply(1:3, function(seed) {
  set.seed(seed)
  system.time(capture.output(fit(model, verbose = FALSE)))[["elapsed"]]
})
cat(median(seconds))
"""


def depmix_seconds(frame):
    """The median of three starts on the biofam model. Needs Rscript with depmixS4."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(f"{folder}/data.csv")
        Path(folder, "fit.R").write_text(DEPMIX, encoding="utf-8")
        run = subprocess.run(
            ["Rscript", f"{folder}/fit.R", f"{folder}/data.csv"], capture_output=True, text=True
        )
    return float(run.stdout) if run.returncode == 0 else None
