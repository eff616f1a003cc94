"""Run a user's program under a handler that gives each latent site its value.

The handlers here run a ``scan`` themselves, so that they meet its sites one step at a time.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Bool
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.errors import DataError
from ppl_models.core.numpyro_internals import ScanCall, mask_of, replace_scan
from ppl_models.core.parameters import Values
from ppl_models.inference.target import Site, constrained, site_log_prob
from ppl_models.results.replicates import replicate

# The event shape of `numpyro.factor`'s distribution, and of anything that wraps it.
_NO_VALUE = (0,)
_WIDEST = {"i": np.int64, "f": np.float64}


def is_discrete(distribution: Distribution) -> bool:
    """Whether a distribution declares a discrete support."""
    support = distribution.support
    return bool(support and not constraints.is_dependent(support) and support.is_discrete)


def is_factor(site: Site) -> bool:
    """Whether an observed site is a `numpyro.factor`, and so holds no data."""
    return site["fn"].event_shape == _NO_VALUE


def batch_shape(site: Site) -> tuple[int, ...]:
    """The batch shape of a site's distribution, broadcast against that of its value."""
    distribution, shape = site["fn"], np.shape(site["value"])
    return np.broadcast_shapes(
        distribution.batch_shape, shape[: max(len(shape) - distribution.event_dim, 0)]
    )


def log_prob(site: Site) -> Array:
    """A site's log density in each cell of its batch."""
    try:
        return site_log_prob(site)
    except jax.errors.TracerArrayConversionError:
        # NumPyro checks a NumPy value in NumPy, even against a traced bound such as a total count.
        return site_log_prob(site | {"value": jnp.asarray(site["value"])})


def unwrapped(distribution: Distribution) -> tuple[Distribution, Numbers]:
    """A distribution without its plates and masks, and the batch elements that no mask removes."""
    match distribution:
        case dist.MaskedDistribution():
            base, kept = unwrapped(distribution.base_dist)
            return base, mask_of(distribution) if kept is True else kept & mask_of(distribution)
        case dist.ExpandedDistribution():
            return unwrapped(distribution.base_dist)
    return distribution, True


def unmasked(distribution: Distribution) -> Bool[Array, "..."]:
    """Which cells of a value no mask removes, in a shape that broadcasts against the value."""
    base, kept = unwrapped(distribution)
    cells = jnp.reshape(jnp.asarray(kept, bool), np.shape(kept) + (1,) * distribution.event_dim)
    return cells & unmasked(base.base_dist) if isinstance(base, dist.Independent) else cells


def coordinate_shape(distribution: Distribution) -> tuple[int, ...]:
    """The shape of a continuous distribution's unconstrained coordinates."""
    return tuple(biject_to(distribution.support).inverse_shape(distribution.shape()))


def widened(carry: Tree) -> Tree:
    """A scan's carry in 64 bits. A program's first carry may have 32, but later ones have 64."""

    def widen(leaf: Numbers) -> Array:
        leaf = jnp.asarray(leaf)
        kind = leaf.dtype.kind if isinstance(leaf.dtype, np.dtype) else None
        return leaf.astype(_WIDEST[kind]) if kind in _WIDEST else leaf

    return jax.tree.map(widen, carry)


class Run(Messenger):
    """One run of a program. ``observations`` replace the data of the sites that they name.

    Without ``own_scans``, NumPyro runs each ``scan``, and its sites arrive with all steps stacked.
    """

    def __init__(self, observations: Values, own_scans: bool) -> None:
        super().__init__()
        self.observations, self.own_scans = observations, own_scans
        # The step and the call of each scan that is under way, outermost first.
        self.steps: tuple[Numbers, ...] = ()
        self.scans: tuple[ScanCall, ...] = ()

    def latent_value(self, site: Site) -> Array:
        """The value to give a latent site."""
        raise NotImplementedError

    def scan(self, call: ScanCall) -> tuple[Tree, Tree]:
        """Run a ``scan``. Returns its last carry and its stacked outputs."""
        raise NotImplementedError

    def now(self, series: Numbers) -> Numbers:
        """The present step of an array that holds every step."""
        return jnp.asarray(series)[self.steps] if self.steps else series

    @contextmanager
    def at_step(self, call: ScanCall, step: Numbers) -> Iterator[None]:
        before = self.steps, self.scans
        self.steps, self.scans = (*self.steps, step), (*self.scans, call)
        try:
            yield
        finally:
            self.steps, self.scans = before

    def process_message(self, msg: Site) -> None:
        match msg["type"]:
            case "control_flow" if self.own_scans:
                replace_scan(msg, self.scan)
            case "param" | "mutable":
                raise DataError(
                    f"Site {msg['name']!r} is not a random variable. Give it a prior, with "
                    "numpyro.sample."
                )
            case "plate" if msg["args"][1] not in (None, msg["args"][0]):
                raise DataError(
                    f"Plate {msg['name']!r} subsamples, which ppl.infer does not. Remove "
                    "subsample_size."
                )
            case "sample" if not msg["is_observed"]:
                if shape := msg["kwargs"].get("sample_shape"):
                    msg["fn"], msg["kwargs"]["sample_shape"] = msg["fn"].expand_by(shape), ()
                msg["value"] = self.latent_value(msg)
            case "sample" if msg["name"] in self.observations:
                msg["value"] = self.now(self.observations[msg["name"]])
            case "sample" if any(msg["name"] in call.given for call in self.scans):
                msg["value"] = self.now(msg["value"])


class PlainRun(Run):
    """A run in which each site has one value. ``kept[name]`` is ``read(site)``, with time first.

    A latent site takes its value from ``values`` or from its unconstrained ``coordinates``.
    Failing those it is drawn with ``key``, or without one is some value in its support. With
    ``replicate`` the observed sites are drawn too, and with ``onward`` later sites read those.
    """

    def __init__(
        self,
        observations: Values,
        own_scans: bool,
        read: Callable[[Site], Tree],
        *,
        values: Mapping[str, Array] | None = None,
        coordinates: Mapping[str, Array] | None = None,
        key: Array | None = None,
        replicate: bool = False,
        onward: bool = False,
    ) -> None:
        super().__init__(observations, own_scans)
        self._read, self._values, self._coordinates = read, values or {}, coordinates or {}
        self._key, self._replicate, self._onward = key, replicate, onward
        self.kept: dict[str, Tree] = {}

    def _key_of(self, site: Site) -> Array:
        assert self._key is not None
        key = jax.random.fold_in(self._key, zlib.crc32(site["name"].encode()))
        for step in self.steps:
            key = jax.random.fold_in(key, step)
        return key

    def latent_value(self, site: Site) -> Array:
        name, distribution = site["name"], site["fn"]
        if name in self._values:
            return self.now(self._values[name])
        if name in self._coordinates:
            site["coordinates"] = self.now(self._coordinates[name])
            value, site["log_jacobian"] = constrained(distribution, site["coordinates"])
            return value
        if self._key is not None:
            return self._drawn(site)
        return feasible(distribution)

    def _drawn(self, site: Site) -> Array:
        try:
            return site["fn"].sample(self._key_of(site))
        except NotImplementedError:
            # A prior that is improper has no draws, so its coordinates are spread around zero.
            site["is_improper"], shape = True, coordinate_shape(site["fn"])
            spread = jax.random.uniform(self._key_of(site), shape, minval=-2, maxval=2)
            return constrained(site["fn"], spread)[0]

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return
        if msg["name"] in self.kept:
            raise DataError(f"Two sites are named {msg['name']!r}. Give each a name of its own.")
        site = msg | {"scans": self.scans}
        if self._replicate and msg.get("is_observed") and not is_factor(msg):
            site["value"] = replicate(msg["fn"], msg["value"], self._key_of(msg))
            if self._onward:
                msg["value"] = site["value"]
        self.kept[msg["name"]] = self._read(site)

    def scan(self, call: ScanCall) -> tuple[Tree, Tree]:
        outer, init, names = self.kept, widened(call.init), list[str]()

        def step(carry: Tree, row: tuple[Array, Tree]) -> tuple[Tree, Tree]:
            self.kept = {}
            with self.at_step(call, row[0]):
                carry, y = call.body(carry, row[1])
            names[:] = self.kept
            return widened(carry), (self.kept, y)

        rows = jnp.arange(call.length), call.xs
        first = jax.tree.map(lambda part: jnp.asarray(part)[0], rows)
        # As under NumPyro's enumeration, the first carry may be one number for all sequences.
        init = jax.tree.map(shaped_like, init, jax.eval_shape(step, init, first)[0])
        carry, (kept, ys) = lax.scan(step, init, rows, reverse=call.reverse)
        self.kept = outer | {name: kept[name] for name in names}
        return carry, ys


def feasible(distribution: Distribution) -> Array:
    """Some value that a distribution can take."""
    if not is_discrete(distribution):
        return constrained(distribution, jnp.zeros(coordinate_shape(distribution)))[0]
    if not distribution.has_enumerate_support:
        return jnp.zeros(distribution.shape(), int)
    return jnp.broadcast_to(support_of(distribution)[0], distribution.shape())


def support_of(distribution: Distribution) -> Array:
    """The values of a discrete distribution, in a vector."""
    return jnp.ravel(unwrapped(distribution)[0].enumerate_support(expand=False)).astype(int)


def shaped_like(leaf: Array, like: Array | jax.ShapeDtypeStruct) -> Array:
    """``leaf`` with the dtype and shape of ``like``. Of any further axis, index 0 is taken."""
    leaf = jnp.asarray(leaf)[(0,) * (np.ndim(leaf) - like.ndim)]
    sizes = like.shape[like.ndim - leaf.ndim :]
    return jnp.broadcast_to(leaf[tuple(map(slice, sizes))], like.shape).astype(like.dtype)
