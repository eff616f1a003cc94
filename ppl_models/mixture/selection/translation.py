"""From a bound mixture and its values to the arrays of `step`, and back."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import bucket
from ppl_models.core.parameters import Parameter, Simplex, Values
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.mixture import parameters
from ppl_models.mixture.bound import BoundMixture
from ppl_models.mixture.selection.step import BLOCK, Candidates, Features, Packed, SpectralPoint
from ppl_models.observations.multivariate_normal.conditioning import LOG_TWO_PI
from ppl_models.observations.multivariate_normal.pooled import (
    CorrelatedMeans,
    PooledCovariances,
    PooledVariances,
)
from ppl_models.observations.multivariate_normal.spectra import along
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances


class Start:
    """Weights, means and covariance matrices without a structure, of standardised columns."""

    def __init__(self, weights: np.ndarray, loc: np.ndarray, covariance: np.ndarray) -> None:
        self.weights, self.loc, self.covariance = weights, loc, covariance

    @cached_property
    def key(self) -> bytes:
        """The same for two starts whose means differ only in their order, or very little."""
        return (np.sort(self.loc, 0).round(2) + 0.0).tobytes()


def features_of(bound: BoundMixture) -> Features:
    table, encoding = bound.training_data, bound.encoding
    rows, (i, j) = (
        (table.values.T - encoding.center) / encoding.sd,
        np.triu_indices(len(encoding.sd)),
    )
    n_blocks = -(-len(rows) // BLOCK)
    room = bucket(n_blocks, 4)
    features, weight = np.zeros((room * BLOCK, 1 + rows.shape[1] + len(i))), np.zeros(room * BLOCK)
    features[: len(rows)] = np.hstack([np.ones((len(rows), 1)), rows, rows[:, i] * rows[:, j]])
    weight[: len(rows)] = table.counts
    blocks, counts = features.reshape(room, BLOCK, -1), weight.reshape(room, BLOCK)
    weighted = np.ascontiguousarray((blocks * counts[..., None]).mT)
    return Features(blocks, weighted, counts, np.asarray(n_blocks))


def _unstructured(bound: BoundMixture) -> Parameter:
    own = bound.parameters["covariance"]
    return own.unstructured if isinstance(own, StructuredCovariances) else own


def has_plain_priors(bound: BoundMixture) -> bool:
    """Whether nothing is fixed, and each prior is flat or is weak with a learnt scale."""
    priors, free = bound.model.priors, _unstructured(bound)
    is_named = isinstance(priors, str) or all(isinstance(each, str) for each in priors.values())
    is_learnt = isinstance(free, PooledCovariances | PooledVariances)
    return is_named and not bound.model.fixed and (free.is_flat or is_learnt)


class Translation:
    """One model, with its components padded to ``room``."""

    def __init__(self, bound: BoundMixture, room: int) -> None:
        self.bound, self.room, self.size = bound, room, bound.model.sizes[0]
        self.code, self.sd = bound.model.constraint, bound.encoding.sd
        keeps_units = self.code.shape == "I" or not (self.code.is_diagonal or self.code.is_affine)
        self.scale = self.sd / np.exp(np.log(self.sd).mean()) if keeps_units else 0 * self.sd + 1
        self.sd_products = np.outer(self.sd, self.sd)
        # What standardising the columns adds to the log-likelihood, with the normal's constant.
        self.shift = -bound.total_weight * (np.log(self.sd) + LOG_TWO_PI / 2).sum()

    @cached_property
    def candidate(self) -> Candidates:
        """The model as one lane, without the lane axis."""
        code, weights = self.code, self.bound.parameters["weights"]
        assert isinstance(weights, Simplex)
        prior = "flat" if _unstructured(self.bound).is_flat else "weak"
        floor = parameters.variance_floor(self.bound.encoding, prior)
        spike_floor = np.minimum(floor, (self.sd / 100) ** 2)
        if code.code == "VII":
            floor = np.full(len(floor), floor.mean())
        loc_precision, loc_constant = self._loc_prior()
        count, total_precision, ridge = self._covariance_prior()
        constant = loc_constant + count * np.linalg.slogdet(total_precision)[1] / 2
        return Candidates(
            is_present=np.arange(self.room) < self.size,
            equal_volume=code.volume == "E",
            equal_shape=code.shape == "E",
            spherical=code.shape == "I",
            diagonal=code.is_diagonal,
            equal_axes=code.orientation == "E",
            scale=self.scale,
            floor=floor / self.sd**2,
            spike_floor=spike_floor / self.sd**2,
            extra_weight=0.0 if weights.concentration is None else weights.concentration[0] - 1,
            loc_precision=loc_precision,
            total_precision=total_precision,
            ridge=ridge,
            count=count,
            share=1 / self.size if code.is_tied else 1.0,
            constant=constant + weights.constant + self.shift,
        )

    def _loc_prior(self) -> tuple[np.ndarray, float]:
        loc = parameters.elementwise(self.bound.parameters["loc"])
        if loc.is_flat:
            return 0 * self.sd_products, 0.0
        precision = np.eye(len(self.sd)) / parameters.loc_width(self.bound.encoding) ** 2
        if isinstance(loc, CorrelatedMeans):
            precision = loc.precision * self.sd_products
        volume = (2 * np.log(self.sd) + LOG_TWO_PI).sum() - np.linalg.slogdet(precision)[1]
        return precision, -self.size * volume / 2

    def _covariance_prior(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Its count, total precision and ridge. One variance for all columns splits them evenly."""
        free, products = _unstructured(self.bound), self.sd_products
        if isinstance(free, PooledCovariances):
            ridge = free.scatter.reshape(products.shape) / products
            return float(free.count), free.total_precision * products, ridge
        if isinstance(free, PooledVariances):
            part, variances = 1 / len(self.sd) if free.fixed.ndim == 1 else 1.0, self.sd**2
            ridge = np.diag(part * free.scatter[0] / variances)
            return part * float(free.count), np.diag(variances / free.unit[0]), ridge
        return 0.0, np.eye(len(self.sd)), 0 * products

    def start_at(self, values: Values) -> Start:
        """Of values whose covariances are in any of a mixture's forms."""
        loc = (values["loc"] - self.bound.encoding.center) / self.sd
        matrices = parameters.covariance_matrices(values, self.bound.model.structure)
        return Start(values["weights"], loc, matrices / self.sd_products)

    def packed(self, starts: Sequence[Start]) -> Packed:
        """Points with the structure near these starts, one to a lane."""
        code, padded = self.code, np.minimum(np.arange(self.room), self.size - 1)
        weights = np.array([start.weights for start in starts])
        loc = np.array([start.loc for start in starts])
        # A constant column's start is all but singular, and must not be taken for a spike.
        ridge = np.diag(np.minimum(100 * self.candidate.spike_floor, 3e-4))
        matrices = np.array([start.covariance + ridge for start in starts])
        matrices *= np.outer(self.scale, self.scale)
        shares = weights[..., None]
        axes: np.ndarray = np.eye(len(self.sd))
        if code.orientation == "V":
            axes = np.linalg.eigh(matrices)[1]
        elif code.orientation == "E":
            axes = np.linalg.eigh((shares[..., None] * matrices).sum(1, keepdims=True))[1]
        variances = np.maximum(along(axes, matrices), 1e-14)
        if code.shape == "I":
            variances = variances.mean(-1, keepdims=True) + 0 * variances
        volume = np.log(variances).mean(-1, keepdims=True)
        shape = np.log(variances) - volume
        logs = np.zeros(loc.shape)
        for part, letter in ((volume, code.volume), (shape, code.shape)):
            logs += part if letter == "V" else (shares * part).sum(1, keepdims=True)
        axes = np.broadcast_to(axes, matrices.shape)
        precisions = (axes**2 * np.exp(-logs)[..., None, :]).sum(-1) * self.scale**2
        lift = np.maximum((self.candidate.floor * precisions).max(-1, keepdims=True), 1)
        logs += np.log(lift if code.volume == "V" else lift.max(1, keepdims=True))
        parts = np.sqrt(shares), loc, logs, axes.reshape(*loc.shape[:2], -1)
        packed = np.concatenate(parts, -1)[:, padded]
        packed[:, self.size :, 0] = 0
        return packed.transpose(1, 2, 0)

    def unpacked(self, point: Float[np.ndarray, "label entry"]) -> Start:
        root, loc, logs, axes = (
            part[..., 0] for part in SpectralPoint.of(point[: self.size, :, None])
        )
        axes = axes / self.scale[:, None]
        return Start(root**2, loc, (axes * np.exp(logs)[:, None]) @ axes.mT)

    def values(self, point: Start) -> Values:
        """A point with the structure, as the model's own parameters."""
        matrices, form = point.covariance * self.sd_products, self.bound.model.structure
        matrices = (matrices + matrices.mT) / 2
        variances = np.diagonal(matrices, 0, 1, 2).copy()
        forms = {"tied": matrices[0], "diagonal": variances, "spherical": variances.mean(1)}
        own, covariance = self.bound.parameters["covariance"], forms.get(form, matrices)
        return {
            "weights": point.weights,
            "loc": self.bound.encoding.center + self.sd * point.loc,
            # A matrix without a structure has a floor in every direction.
            "covariance": own.nearest(covariance) if isinstance(own, Covariances) else covariance,
        }
