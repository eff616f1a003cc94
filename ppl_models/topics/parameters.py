"""The topic models' own kinds of parameter, and their one symmetry."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Float, Int

from ppl_models.core.arrays import namespace
from ppl_models.core.codec import arguments
from ppl_models.core.parameters import Elementwise, Parameter, Simplex, Values, log_prior
from ppl_models.core.parameters.base import Numbers
from ppl_models.core.parameters.priors import describe
from ppl_models.core.parameters.sites import MatrixT
from ppl_models.inference.alignment import Permutations
from ppl_models.regression.slopes import Slopes

# Topics this far apart, by Hellinger's distance, belong to different modes.
DISTINCT = 0.2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SmoothedTopics(Simplex):
    """Rows with a symmetric Dirichlet prior, whose concentration is another parameter."""

    @classmethod
    def of(cls, name: str, fixed: np.ndarray) -> "SmoothedTopics":
        return cls(**arguments(Simplex.build(name, "flat", fixed)) | {"concentration": np.ones(())})

    def given(self, beta: Numbers) -> "SmoothedTopics":
        n_free = self.varies.sum(-1)
        totals = jnp.where(n_free > 0, gammaln(jnp.maximum(n_free, 1) * beta), 0)
        return replace(
            self,
            concentration=jnp.broadcast_to(beta, self.shape),  # type: ignore[arg-type]
            constant=totals.sum() - n_free.sum() * gammaln(beta),
        )

    def describe(self) -> str:
        return "Dirichlet(beta)"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class PooledCoefficients(Elementwise):
    """Columns eta_j ~ Normal(mu, Sigma), with Sigma ~ InverseWishart(upsilon, omega) averaged out.

    That leaves a matrix t distribution on eta = (value - origin) / unit.
    """

    mu: Float[np.ndarray, " topic"]
    upsilon: Float[np.ndarray, ""]
    omega: Float[np.ndarray, "topic topic"]

    @classmethod
    def of(
        cls, plain: Elementwise, mu: np.ndarray, upsilon: float, omega: np.ndarray
    ) -> "PooledCoefficients":
        return cls(**arguments(plain), mu=mu, upsilon=np.asarray(float(upsilon)), omega=omega)

    @property
    def is_flat(self) -> bool:
        return False

    def scatter(self, eta: Numbers) -> Float[Numbers, "topic topic"]:
        """The scale of Sigma's inverse-Wishart given standardised coefficients."""
        offsets = eta - self.mu[:, None]
        return self.omega + offsets @ offsets.T

    def log_density(self, scatter: Numbers) -> Numbers:
        """Return the log prior of standardised coefficients that have this `scatter`."""
        xp, (n_topics, n_responses) = namespace(scatter, self.omega), self.shape
        from scipy import special

        log_gamma = special.gammaln if xp is np else gammaln
        halves = (self.upsilon - xp.arange(n_topics)) / 2
        return (
            (log_gamma(halves + n_responses / 2) - log_gamma(halves)).sum()
            - n_topics * n_responses * np.log(np.pi) / 2
            + self.upsilon * xp.log(xp.diag(xp.linalg.cholesky(self.omega))).sum()
            - (self.upsilon + n_responses) * xp.log(xp.diag(xp.linalg.cholesky(scatter))).sum()
        )

    def log_prior(self, value: Numbers) -> Numbers:
        scatter = self.scatter((value - self.origin) / self.unit)
        return self.log_density(scatter) - jnp.log(self.unit).sum()

    def distribution(self) -> MatrixT:
        return MatrixT(self)

    def sample(self, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key)
        wishart = dist.InverseWishartCholesky(
            self.upsilon, scale_matrix=self.omega, validate_args=False
        )
        eta = self.mu[:, None] + wishart.sample(keys[0]) @ jax.random.normal(keys[1], self.shape)
        return self.nearest(self.origin + self.unit * eta)

    def describe(self) -> str:
        wishart = describe("InverseWishart", upsilon=self.upsilon, Omega=np.diag(self.omega))
        return f"{describe('Normal', mu=self.mu)} with a shared covariance ~ {wishart}"


def with_log_prior(
    parameters: Mapping[str, Parameter], coordinates: Mapping[str, Numbers], jacobian: Numbers
) -> tuple[Values, Numbers]:
    """The values at these coordinates, any others being fixed; and the log prior there.

    A flat prior is flat in the coordinates, whatever the ``jacobian``.
    """
    values = {name: p.fixed for name, p in parameters.items()}
    moving = {name: parameters[name] for name in coordinates}
    values |= {name: p.constrain(coordinates[name]) for name, p in moving.items()}
    proper = (item for item in moving.items() if not item[1].is_flat)
    volume = sum(p.log_jacobian(p.embed(coordinates[name])) for name, p in proper)
    present = {name: p for name, p in parameters.items() if name in moving or not p.size}
    return values, log_prior(present, values) + jacobian * volume


class TopicOrder(Permutations):
    """Topics are matched by their words alone, among those that the priors treat alike."""

    def _pack(self, values: Values) -> Values:
        return {"topics": self.parameters["topics"].pack(values["topics"])}

    @functools.cached_property
    def classes(self) -> Int[np.ndarray, " label"]:
        traits: list[np.ndarray] = []
        for name in self.axes:
            p = self.parameters[name]
            assert isinstance(p, Simplex | Elementwise | Slopes)
            traits += [] if p.varies.all() else [p.fixed]
            if isinstance(p, PooledCoefficients):
                apart = p.omega[~np.eye(self.n_labels, dtype=bool)]
                distinct = np.arange(self.n_labels) * (apart != apart[:1]).any()
                traits += [p.mu, np.diag(p.omega), distinct]
            elif name in self.custom:
                leaves = jax.tree.leaves(p.concentration if isinstance(p, Simplex) else p.prior)
                traits += [np.broadcast_to(leaf, p.shape) for leaf in leaves]
        first: dict[bytes, int] = {}
        keys = (b"".join(trait[k].tobytes() for trait in traits) for k in range(self.n_labels))
        return np.array([first.setdefault(key, k) for k, key in enumerate(keys)])

    @functools.cached_property
    def _allowed(self) -> Int[np.ndarray, "order label"]:
        orders = np.array(list(itertools.permutations(range(self.n_labels))))
        return orders[(self.classes[orders] == self.classes).all(1)]

    def by_size(self, sizes: np.ndarray) -> Int[np.ndarray, " label"]:
        """The order that puts the largest topics first, as far as they may be exchanged."""
        order = np.empty(self.n_labels, int)
        order[np.argsort(self.classes, kind="stable")] = np.lexsort((-sizes, self.classes))
        return order

    def order(self, values: Values) -> Int[np.ndarray, " label"]:
        return self.by_size(-self.sort_keys(values)[0])

    def matching(self, values: Values, pivot: Values) -> Int[np.ndarray, " label"]:
        """The order that makes ``values`` most like ``pivot``."""
        return self.matchings(values["topics"][None], pivot["topics"])[0]

    def matchings(
        self, draws: Float[np.ndarray, "draw topic word"], pivot: Float[np.ndarray, "topic word"]
    ) -> Int[np.ndarray, "draw label"]:
        return self._match(-(np.sqrt(pivot) @ np.sqrt(draws).mT))

    def gaps(self, a: Values, b: Values) -> Float[np.ndarray, " label"]:
        """The Hellinger distance from each topic of ``b`` to its match in ``a``."""
        matched = a["topics"][self.matching(a, b)]
        return np.sqrt(np.maximum(0, 1 - np.sqrt(matched * b["topics"]).sum(1)))

    def distance(self, a: Values, b: Values) -> float:
        """The largest Hellinger distance between matched topics."""
        return float(self.gaps(a, b).max())
