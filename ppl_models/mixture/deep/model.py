"""The specification of a deep Gaussian mixture."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.core.frozen import Fields
from ppl_models.inference.ordering import OrderBy
from ppl_models.mixture import programs
from ppl_models.mixture.deep.layers import layer_names
from ppl_models.mixture.deep.parameters import INNER_NOISE
from ppl_models.mixture.fit import DeepMixtureFit
from ppl_models.mixture.model import WEAK_LOC, WEAK_WEIGHTS, MixtureOfNormals

# Inner layers leave long ridges, along which the likelihood is flat and only the prior changes.
# Following them to the end takes long and changes no prediction, so the tolerance is looser.
_ALONG_RIDGES = {"tol": 1e-8, "max_iter": 10_000}
LOADINGS = ("free", "shared", "pooled")


@storable("deep_gaussian_mixture", if_absent={"loadings": "free"})
@dataclass(frozen=True, eq=False, repr=False)
class DeepGaussianMixture(MixtureOfNormals[DeepMixtureFit]):
    """Layers of mixtures of factor analysers, each modelling the factors of the one above.

    Parameters
    ----------
    n_components, n_factors : int or tuple
        Per layer, starting next to the data. The factors must decrease from layer to layer, and be
        fewer than the columns. One layer is a mixture of factor analysers.
    loadings : {"pooled", "shared", "free"}, or a tuple with one for each layer
        Whether the components' loadings are drawn towards their mean by an amount that is learnt,
        are one matrix, or are unrelated. Pooling is the weak prior of the loadings, so a prior of
        your own, or ``"flat"``, takes its place.
    columns, order_by, priors, fixed
        As for `GaussianMixture`. Layer 1 has ``weights_1``, ``loc_1``, ``loadings_1`` and the
        variances ``noise_1``; and so on.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> simulated = ppl.datasets.simulate_deep_clusters(600, seed=1)
    >>> fit = ppl.DeepGaussianMixture((2, 2), (2, 1)).fit(simulated.data)
    >>> fit.params["loadings_1"].dims
    ('component_1', 'column', 'factor_1')
    """

    n_components: Any = (3, 2)
    n_factors: Any = (4, 2)
    _: KW_ONLY
    loadings: str | Sequence[str] = "pooled"
    columns: Sequence[Hashable] | None = None
    order_by: OrderBy = None
    priors: Any = "weak"
    fixed: Mapping[str, Any] = field(default_factory=dict)

    fit_class = DeepMixtureFit
    loc_name = "loc_1"
    enumerated_program = staticmethod(programs.deep_enumerated_program)

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        kept = super()._converted(given)
        for name in sorted(given.keys() & {"n_components", "n_factors"}):
            counts = list(given[name]) if np.ndim(given[name]) else [given[name]]
            for count in counts:
                require_count(name, count)
            kept[name] = tuple(map(int, counts))
        if isinstance(given.get("loadings"), list):
            kept["loadings"] = tuple(given["loadings"])
        return kept

    def __post_init__(self) -> None:
        if not self.sizes or len(self.sizes) != len(self.n_factors):
            raise DataError(
                f"n_components and n_factors need one entry per layer, but are {self.sizes} and "
                f"{self.n_factors}."
            )
        for kind in self.kinds_of_loadings:
            require_known("kind of loadings", kind, LOADINGS)
        if len(self.kinds_of_loadings) != len(self.sizes):
            raise DataError(
                f"loadings needs one word, or one for each of {len(self.sizes)} layers, but is "
                f"{self.loadings}."
            )
        self._require_decreasing(self.n_factors)
        self._check()

    def _require_decreasing(self, widths: tuple[int, ...], context: str = "") -> None:
        if any(above <= below for above, below in pairwise(widths)):
            raise DataError(
                "The factors must decrease strictly from layer to layer: columns > n_factors[0] > "
                f"n_factors[1] > ... >= 1. Here n_factors is {self.n_factors}{context}."
            )

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.n_components

    @property
    def factor_counts(self) -> tuple[int, ...]:
        return self.n_factors

    @property
    def structure(self) -> str:
        return "deep"

    @property
    def kinds_of_loadings(self) -> tuple[str, ...]:
        if isinstance(self.loadings, tuple):
            return self.loadings
        return (str(self.loadings),) * len(self.sizes)

    @property
    def _cluster_parameters(self) -> Sequence[str]:
        shared = ["loadings_1"] * (self.kinds_of_loadings[0] == "shared")
        return [name for name in layer_names(1) if name not in shared]

    def require_columns(self, columns: Sequence[Hashable]) -> None:
        super().require_columns(columns)
        n_columns = len(columns)
        self._require_decreasing(
            (n_columns, *self.factor_counts), f", and there are {n_columns} columns"
        )

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        if method in ("em", "map") and len(self.sizes) > 1:
            options |= _ALONG_RIDGES | options
        return super().configure(problem, method, options)

    def weak_priors(self) -> dict[str, str]:
        noise = "Gamma on the precision, worth one observation"
        texts = (
            WEAK_WEIGHTS,
            WEAK_LOC,
            "Normal(0, column sd)",
            f"{noise} at the column's local sd",
        )
        described: dict[str, str] = {}
        for number, kind in enumerate(self.kinds_of_loadings, 1):
            described |= zip(layer_names(number), texts, strict=True)
            if kind == "pooled" and self.sizes[number - 1] > 1:
                described[f"loadings_{number}"] += " on their mean, with a learnt spread about it"
            inner = f"{noise} of variance {INNER_NOISE:g}"
            texts = (WEAK_WEIGHTS, "Normal(0, 1)", "Normal(0, 1)", inner)
        return described
