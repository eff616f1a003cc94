"""Starting values: partition a sample of the rows, then fit each part by itself."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.kmeans import k_means
from ppl_models.core.parameters import Values
from ppl_models.execution.workers import check_stop
from ppl_models.mixture import forms
from ppl_models.mixture.blocks import layer_names, layers_of
from ppl_models.mixture.data import Encoding, Table
from ppl_models.mixture.layers import Layer, paths_of
from ppl_models.mixture.registration import refine, register

if TYPE_CHECKING:
    from ppl_models.mixture.bound import BoundMixture

type Points = Float[np.ndarray, "row column"]
type Codes = Int[np.ndarray, " row"]

_SAMPLE = 2000
_WARD_ROWS = 600
_MOVES = 12


def representative(table: Table, encoding: Encoding, most: int) -> Table:
    """About ``most`` rows or fewer, unweighted, spread evenly through the data.

    They are the same, and in the same order, however the rows are ordered or repeats are written.
    """
    direction = np.random.default_rng(0).standard_normal(len(encoding.order))
    key = np.zeros(len(table))
    for slope, j in zip(direction, encoding.order, strict=True):
        term = (table.values[j] - encoding.center[j]) * (slope / encoding.spread[j])
        key += np.where(term == term, term, slope / 3)
    order = np.argsort(key)

    def spaced(counts: np.ndarray, most: int) -> np.ndarray:
        totals = np.cumsum(counts[order])
        size = min(most, max(round(totals[-1]), np.count_nonzero(counts)))
        return order[np.searchsorted(totals, (np.arange(size) + 0.5) * totals[-1] / max(size, 1))]

    rows = spaced(table.counts, most)
    if table.labels is not None and len(rows) == most:
        # However few, the labelled rows decide which component is which.
        known = (table.counts * (table.labels == label) for label in range(table.labels.max() + 1))
        rows = np.concatenate([rows, *(spaced(counts, 20) for counts in known)])
    return table.take(rows, weighted=False)


def _means(points: Points, codes: Codes, count: int) -> Points:
    members = codes == np.arange(count)[:, None]
    return members @ points / np.maximum(members.sum(1), 1)[:, None]


def _nearest(points: Points, centres: Points) -> Codes:
    return (points @ centres.T - (centres**2).sum(1) / 2).argmax(1)


def _k_means(points: Points, count: int, rng: np.random.Generator) -> Codes:
    return k_means(points, count, rng, 10)


def _random(points: Points, count: int, rng: np.random.Generator) -> Codes:
    return rng.permutation(len(points)) % count


def _ward(points: Points, count: int, rng: np.random.Generator) -> Codes:
    """Of a random part of the rows, so that two starts differ."""
    from scipy.cluster.hierarchy import fcluster, linkage

    some = rng.permutation(points)[: min(_WARD_ROWS, max(count + 1, int(0.8 * len(points))))]
    codes = fcluster(linkage(some, "ward"), count, "maxclust") - 1
    return _nearest(points, _means(some, codes, codes.max() + 1))


def _mixture(points: Points, count: int, rng: np.random.Generator) -> Codes:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    kind = "full" if len(points) > 3 * count * points.shape[1] else "diag"
    seed = int(rng.integers(2**31))
    mixture = GaussianMixture(count, covariance_type=kind, reg_covar=1e-3, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.set_params(max_iter=30).fit_predict(points)


def _sphered(points: Points, count: int, rng: np.random.Generator) -> Codes:
    """k-means on leading principal components of equal variance, which finds thin clusters."""
    axes = _leading_axes(points, min(points.shape[1], 2 * count), rng)[1]
    scores = points @ axes
    return k_means(scores / (scores.std(0) + 1e-6), count, rng, 5)


def _few_columns(points: Points, count: int, rng: np.random.Generator) -> Codes:
    chosen = rng.permutation(points.shape[1])[: rng.integers(1, points.shape[1] // 2 + 2)]
    return k_means(points[:, chosen], count, rng, 2)


PARTITIONS = {"kmeans": _k_means, "random": _random, "ward": _ward, "mixture": _mixture}
_DEFAULT = (_k_means, _ward, _sphered, _few_columns, _k_means, _random, _sphered, _few_columns)


def _leading_axes(points: Points, count: int, rng: np.random.Generator) -> tuple[Points, Points]:
    """The largest eigenvalues and vectors of ``points' points``, in time linear in the columns."""
    basis = rng.standard_normal((points.shape[1], min(count + 4, points.shape[1])))
    for _ in range(2):
        basis = np.linalg.qr(points.T @ (points @ basis)).Q
    scores = points @ basis
    sizes, axes = np.linalg.eigh(scores.T @ scores)
    return sizes[::-1][:count], basis @ axes[:, ::-1][:, :count]


def _factor_analysis(
    residuals: Points, depth: int, variance: np.ndarray, rng: np.random.Generator
) -> tuple[Points, np.ndarray, Points]:
    """Loadings, noise and scores, from a few rounds of the likelihood's fixed-point equations."""
    noise = variance / 2
    for _ in range(3):
        white = residuals / np.sqrt(noise)
        sizes, axes = _leading_axes(white, depth, rng)
        sizes = np.maximum(sizes / (len(residuals) + 1), 1.1)
        loadings = np.sqrt(noise)[:, None] * axes * np.sqrt(sizes - 1)
        noise = np.maximum(variance - (loadings**2).sum(1), variance / 20)
    return loadings, noise, white @ axes * (np.sqrt(sizes - 1) / sizes)


class Starter:
    """Works on standardised columns in the order of their names, with gaps filled by means."""

    def __init__(self, bound: "BoundMixture", rng: np.random.Generator) -> None:
        self.bound, self.model, self.rng = bound, bound.model, rng
        encoding, sample = bound.encoding, bound.sample
        self.order, self.labels = encoding.order, sample.labels
        self.center, self.spread = encoding.center[self.order], encoding.spread[self.order]
        self.least = (encoding.local[self.order] / self.spread) ** 2 / 10
        points = (sample.values[self.order].T - self.center) / self.spread
        self.missing, self.points = np.isnan(points), np.nan_to_num(points)

    @staticmethod
    def sample_of(table: Table, encoding: Encoding, n_paths: int) -> Table:
        return representative(table, encoding, max(_SAMPLE, 10 * n_paths))

    def start(self, index: int, kind: str | None = None) -> Values:
        """The ``index``-th start: of one ``kind`` of partition, or of several in turn."""
        check_stop()
        partition = PARTITIONS[kind] if kind else _DEFAULT[index % len(_DEFAULT)]
        codes = self._partition(partition, self.points, self.model.sizes[0])
        return self._from(codes, by_labels=index % 2 == 0)

    def _partition(self, partition: Callable[..., Codes], points: Points, count: int) -> Codes:
        if count == 1 or len(points) <= count:
            return np.arange(len(points)) % count
        return partition(points, count, self.rng)

    def _respecting_labels(self, codes: Codes, by_labels: bool) -> Codes:
        """Number the parts as the known labels are, or grow them around those labels."""
        from scipy.optimize import linear_sum_assignment

        if self.labels is None:
            return codes
        count, known = self.model.sizes[0], self.labels >= 0
        votes = np.zeros((count, count))
        np.add.at(votes, (codes[known], self.labels[known]), 1)
        codes = linear_sum_assignment(votes, maximize=True)[1][codes]
        if by_labels:
            centres = np.where(
                votes.any(0)[:, None],
                _means(self.points, self.labels, count),
                _means(self.points, codes, count),
            )
            codes = _nearest(self.points, centres)
        return np.where(known, self.labels, codes)

    def _parts(
        self, points: Points, codes: Codes, count: int, missing: np.ndarray | bool = False
    ) -> tuple[np.ndarray, Points, Points]:
        """Each part's weight and mean, and each row's residual."""
        sizes, seen = np.bincount(codes, minlength=count), ~np.broadcast_to(missing, points.shape)
        means = _means(points, codes, count) / np.maximum(_means(seen * 1.0, codes, count), 1e-9)
        return (sizes + 1) / (sizes + 1).sum(), means, (points - means[codes]) * seen

    def _from(self, codes: Codes, by_labels: bool = False, inner: Codes | None = None) -> Values:
        codes, back = self._respecting_labels(codes, by_labels), np.argsort(self.order)
        center, spread = self.center[back], self.spread[back]
        if self.model.structure != "deep":
            weights, loc, covariance = self._plain(codes)
            covariance = self._in_units(covariance, weights, back)
            values = {"weights": weights, "loc": center + spread * loc[:, back]}
            return self.bound.nearest(values | {"covariance": covariance})
        first, *rest = self._layers(self.points, codes, 0, inner)
        first = Layer(
            first.weights,
            center + spread * first.loc[:, back],
            spread[:, None] * first.loadings[:, back],
            spread**2 * first.noise[:, back],
        )
        values = {}
        for number, layer in enumerate([first, *rest], 1):
            values |= zip(layer_names(number), layer, strict=True)
        return self.bound.nearest(values)

    def _plain(self, codes: Codes) -> tuple[np.ndarray, Points, np.ndarray]:
        """Scatter is shrunk to the pooled variances, so that rows can leave a small part."""
        count, size = self.model.sizes[0], self.points.shape[1]
        weights, loc, residuals = self._parts(self.points, codes, count, self.missing)
        pooled, parts = (
            (residuals**2).mean(0) + self.least,
            (residuals[codes == i] for i in range(count)),
        )
        if self.model.structure in ("full", "tied"):
            scatter = [(p.T @ p + size * np.diag(pooled)) / (len(p) + size) for p in parts]
        else:
            scatter = [((p**2).sum(0) + pooled) / (len(p) + 1) for p in parts]
        return weights, loc, np.array(scatter)

    def _in_units(self, covariance: np.ndarray, weights: np.ndarray, back: Codes) -> np.ndarray:
        if covariance.ndim == 2:
            variances = (covariance * self.spread**2)[:, back]
            return variances.mean(1) if self.model.structure == "spherical" else variances
        covariance = (covariance * np.outer(self.spread, self.spread))[:, back][:, :, back]
        return (
            np.tensordot(weights, covariance, 1) if self.model.structure == "tied" else covariance
        )

    def _layers(
        self, points: Points, codes: Codes, level: int, given: Codes | None = None
    ) -> list[Layer]:
        """Factor-analyse each part, and then treat the scores of all parts as the next rows.

        ``given`` holds clusters within each part, if they are known.
        """
        count, depth = self.model.sizes[level], self.model.n_factors[level]
        weights, loc, residuals = self._parts(points, codes, count, level == 0 and self.missing)
        pooled = (residuals**2).mean(0) + (0.01 if level else self.least)
        loadings, noise = np.zeros((*loc.shape, depth)), np.zeros(loc.shape)
        scores = np.zeros((len(points), depth))
        for i in range(count):
            part = residuals[codes == i]
            variance = ((part**2).sum(0) + pooled) / (len(part) + 1)
            loadings[i], noise[i], scores[codes == i] = _factor_analysis(
                part, depth, variance, self.rng
            )
        layer = Layer(weights, loc, loadings, noise)
        if level + 1 == len(self.model.sizes):
            return [layer]
        n_inner, inner = self.model.sizes[level + 1], np.zeros(len(points), int)
        for i in range(count):
            rows = codes == i
            inner[rows] = self._within(scores[rows], n_inner) if given is None else given[rows]
        register(scores, loadings, codes, inner, n_inner, self.rng)
        return [layer, *self._layers(scores, inner, level + 1)]

    def _within(self, scores: Points, count: int) -> Codes:
        if count == 1 or len(scores) <= count:
            return np.arange(len(scores)) % count
        tries = (self._partition(kind, scores, count) for kind in (_k_means, _few_columns))
        return max((refine(scores, codes, count) for codes in tries), key=lambda pair: pair[0])[1]

    def neighbours(self, values: Values) -> list[Values]:
        """Dissolve one component and split another; restart the inner layers; or swap layers."""
        count = self.model.sizes[0]
        paths = paths_of(layers_of(values, self.model.structure, self.bound.encoding.center))
        form, rows = forms.exact_form(paths), (self.points * self.spread)[:, np.argsort(self.order)]
        scores = np.hstack([form.score(block.T)[0] for block in np.array_split(rows, 16)])
        path, scores = scores.argmax(0), scores.reshape(count, -1, len(rows)).max(1)
        moved = []
        for pair in self.rng.permutation(count * (count - 1))[: _MOVES if count > 2 else 0]:
            spare, split = pair % count, (pair % count + 1 + pair // count) % count
            codes = np.where(np.arange(count)[:, None] == spare, -np.inf, scores).argmax(0)
            members = np.flatnonzero(codes == split)
            codes[members[self._partition(_k_means, self.points[members], 2) == 1]] = spare
            moved.append(self._from(codes))
        codes, *inner = np.unravel_index(path, self.model.sizes)
        for i in range(_MOVES if inner else 0):
            moved.append(self._from(codes, inner=inner[0] if i % 2 else None))
        # The clusters may have ended up in an inner layer.
        return moved + [self._from(codes % count) for codes in inner]
