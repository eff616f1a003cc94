"""Each site shows its prior by name, and NumPyro sees the posterior that the engines do."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import potential_energy
from scipy import stats

import ppl_models as ppl
from ppl_models.core.parameters import Elementwise, Simplex, sample_sites
from ppl_models.core.parameters.angles import Angle
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.inference.target import Target

NAN = np.nan
SCALE = np.array([[4.0, 1.0], [1.0, 2.0]])


def covariances(prior, first=NAN):
    fixed = np.stack([np.full((2, 2), first), np.full((2, 2), NAN)])
    unit = np.array([3.0, 0.1])
    return Covariances.build(
        "c", prior, fixed, unit=unit, typical=unit**2, count=1, floor=unit / 99
    )


def positive(prior, fixed):
    return Elementwise.build("x", prior, np.array(fixed), None, domain=(0, np.inf))


def parameters():
    """Each under the name that its site should show, and a word that keeps the names apart."""
    return {
        "Dirichlet rows": Simplex.build("p", "weak", np.full((2, 3), NAN)),
        "ConditionalDirichlet rows": Simplex.build("p", "weak", np.array([0.2, NAN, NAN])),
        "ImproperUniform rows": Simplex.build("p", "flat", np.full(3, NAN)),
        "Gamma free": positive(dist.Gamma(2.0, 3.0), [NAN, NAN]),
        "Uniform masked": positive(dist.Uniform(1.0, 2.0), [7.0, NAN]),
        "InverseWishart weak": covariances("weak"),
        "InverseWishart masked": covariances(dist.InverseWishart(5.0, SCALE), SCALE),
        "Wishart given": covariances(dist.Wishart(5.0, SCALE)),
        "Wrapped angle": Angle.on_circle("a", "weak", np.array([1.0, NAN]), 0.0, 0.0),
    }


def test_each_site_has_its_priors_name(x64):
    own = parameters()
    names = get_model_relations(lambda: sample_sites(own))["sample_dist"]
    assert names == {name: name.split()[0] for name in own}


def test_numpyro_and_the_engines_have_one_density_over_the_coordinates(x64):
    own = parameters()
    target = Target.of_parameters(sample_sites, own, own)
    z = np.random.default_rng(0).normal(size=target.size)
    energy = jax.jit(lambda z: potential_energy(sample_sites, (own,), {}, target.density.split(z)))
    assert -energy(z) == pytest.approx(target.evaluate(z, jacobian=True).value, rel=1e-10)


def test_the_weak_covariance_site_has_the_inverse_wisharts_density(x64):
    program = handlers.substitute(sample_sites, {"c": np.stack([SCALE, 2 * SCALE])})

    def log_prob():
        site = handlers.trace(program).get_trace({"c": covariances("weak")})["c"]
        return site["fn"].log_prob(site["value"])

    prior = stats.invwishart(4, np.diag([9, 0.01]))
    assert jax.jit(log_prob)() == pytest.approx(prior.logpdf(SCALE) + prior.logpdf(2 * SCALE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [ppl.GaussianMixture(1), ppl.HMM(1, "normal")], ids=["GMM", "HMM"]
)
def test_plain_nuts_samples_the_same_posterior_on_badly_scaled_data(model):
    y = 3e7 + 2e5 * np.random.default_rng(0).normal(size=25)
    mcmc = MCMC(NUTS(model.program), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), model.prepare(y))
    ours = model.fit(y, "nuts").draws
    for name, theirs in mcmc.get_samples().items():
        assert abs(np.mean(theirs) - ours[name].mean()) <= 0.1 * ours[name].std()
