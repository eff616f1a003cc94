"""Starting values: cluster a sample of the rows, then fit each cluster by itself."""

import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from ppl_models.core.outliers import bulk_of, cluster_apart, drawn_in
from ppl_models.core.parameters import Parameter, Values, nearest
from ppl_models.execution.workers import check_stop
from ppl_models.mixture.clusterings import (
    CLUSTERINGS,
    CLUSTERINGS_FOR_MATRICES,
    DEFAULT_CLUSTERINGS,
    Clustering,
    Codes,
    Points,
    by_few_columns,
    by_k_means,
    cluster_means,
    nearest_centre,
)
from ppl_models.mixture.data import MixtureEncoding, MixtureTable
from ppl_models.mixture.deep.layers import Layer, layer_names, layers_of, paths_of
from ppl_models.mixture.deep.registration import refine, register
from ppl_models.mixture.deep.starts import factor_analyses, reflected, regrouped, starts_together
from ppl_models.mixture.gaussian import forms
from ppl_models.mixture.specification import MixtureSpecification
from ppl_models.observations.multivariate_normal.pooled import can_learn_scale

# The most neighbouring starts of each kind.
_MOVES = 12
# With fewer rows than this per component and column, single rows sway a covariance matrix.
_FEW_ROWS = 10


class StartMaker:
    """The starts of the search, and its moves from one mode towards another.

    It works on a ``sample`` with standardised columns in the order of their names, and with missing
    cells at their columns' means. These are ``points``, and ``robust_points`` are the same rows
    scaled by robust sds, with outliers drawn in. ``least`` is added to each column's variance.
    """

    def __init__(
        self,
        model: MixtureSpecification,
        parameters: Mapping[str, Parameter],
        encoding: MixtureEncoding,
        sample: MixtureTable,
        rng: np.random.Generator,
    ) -> None:
        self.model, self.parameters, self.encoding, self.rng = model, parameters, encoding, rng
        self.order, self.labels = encoding.order, sample.labels
        self.center, self.sd = encoding.center[self.order], encoding.sd[self.order]
        self.least = (encoding.local[self.order] / self.sd) ** 2 / 10
        points = (sample.values[self.order].T - self.center) / self.sd
        self.missing, self.points = np.isnan(points), np.nan_to_num(points)
        # Outliers inflate a column's sd, which would hide its clusters.
        center, sd, self.outlying = bulk_of(points)
        self.robust_points = drawn_in(
            np.nan_to_num((points - center) / np.where(sd > 1e-12, sd, 1))
        )

    @property
    def _has_matrices(self) -> bool:
        return self.model.structure in ("full", "tied")

    def start(self, index: int, kind: str | None = None) -> Values:
        """Return the ``index``-th start: of one ``kind`` of clustering, or of several in turn."""
        check_stop()
        in_turn = CLUSTERINGS_FOR_MATRICES if self._has_matrices else DEFAULT_CLUSTERINGS
        clustering = CLUSTERINGS[kind] if kind else in_turn[index % len(in_turn)]
        cluster, count = functools.partial(self._cluster, clustering), self.model.sizes[0]
        if index % 3 == 2:
            codes = cluster_apart(cluster, self.robust_points, self.outlying, count, self.rng)
        else:
            codes = cluster(self.points if index % 3 else self.robust_points, count)
        return self._start_from(codes, by_labels=index % 2 == 0)

    def _cluster(self, clustering: Clustering, points: Points, count: int) -> Codes:
        if count == 1 or len(points) <= count:
            return np.arange(len(points)) % count
        return clustering(points, count, self.rng)

    def _respecting_labels(self, codes: Codes, by_labels: bool) -> Codes:
        """Number the clusters as the known labels are, or grow them around those labels."""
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
                cluster_means(self.points, self.labels, count),
                cluster_means(self.points, codes, count),
            )
            codes = nearest_centre(self.points, centres)
        return np.where(known, self.labels, codes)

    def _summarise(
        self, points: Points, codes: Codes, count: int, missing: np.ndarray | bool = False
    ) -> tuple[np.ndarray, Points, Points]:
        """Return each cluster's weight and mean, and each row's residual."""
        sizes, seen = np.bincount(codes, minlength=count), ~np.broadcast_to(missing, points.shape)
        means = cluster_means(points, codes, count) / np.maximum(
            cluster_means(seen * 1.0, codes, count), 1e-9
        )
        return (sizes + 1) / (sizes + 1).sum(), means, (points - means[codes]) * seen

    def _start_from(
        self, codes: Codes, by_labels: bool = False, inner: Codes | None = None
    ) -> Values:
        """Fit each cluster by itself. ``inner`` holds the second layer's clusters, if known."""
        codes, back = self._respecting_labels(codes, by_labels), np.argsort(self.order)
        center, sd = self.center[back], self.sd[back]
        if self.model.structure != "deep":
            weights, loc, covariance = self._plain(codes)
            covariance = self._in_units(covariance, weights, back)
            values = {"weights": weights, "loc": center + sd * loc[:, back]}
            return nearest(self.parameters, values | {"covariance": covariance})
        first, *rest = self._layers(self.points, codes, 0, inner)
        first = Layer(
            first.weights,
            center + sd * first.loc[:, back],
            sd[:, None] * first.loadings[:, back],
            sd**2 * first.noise[:, back],
        )
        values = {}
        for number, layer in enumerate([first, *rest], 1):
            if len(self.parameters[f"loadings_{number}"].shape) == 2:
                layer = layer._replace(loadings=layer.loadings[0])
            values |= zip(layer_names(number), layer, strict=True)
        return nearest(self.parameters, values)

    def _plain(self, codes: Codes) -> tuple[np.ndarray, Points, np.ndarray]:
        """Return weights, means and covariances, shrunk so that rows can leave a small cluster."""
        count, size = self.model.sizes[0], self.points.shape[1]
        weights, loc, residuals = self._summarise(self.points, codes, count, self.missing)
        pooled, parts = (
            (residuals**2).mean(0) + self.least,
            (residuals[codes == i] for i in range(count)),
        )
        if self._has_matrices:
            # Given rows enough, the pooled matrix keeps a thin cluster thin at any angle.
            common = np.diag(pooled)
            if can_learn_scale(len(residuals), size, count):
                common = residuals.T @ residuals / len(residuals) + 1e-9 * common
            scatter = [(p.T @ p + size * common) / (len(p) + size) for p in parts]
        else:
            scatter = [((p**2).sum(0) + pooled) / (len(p) + 1) for p in parts]
        return weights, loc, np.array(scatter)

    def _in_units(self, covariance: np.ndarray, weights: np.ndarray, back: Codes) -> np.ndarray:
        """Convert standardised covariances to the data's units, column order and structure."""
        if covariance.ndim == 2:
            variances = (covariance * self.sd**2)[:, back]
            return variances.mean(1) if self.model.structure == "spherical" else variances
        covariance = (covariance * np.outer(self.sd, self.sd))[:, back][:, :, back]
        return (
            np.tensordot(weights, covariance, 1) if self.model.structure == "tied" else covariance
        )

    def _layers(
        self, points: Points, codes: Codes, level: int, given: Codes | None = None
    ) -> list[Layer]:
        """Factor-analyse each cluster, and then treat all their scores as the next rows.

        ``given`` holds the inner clusters within each, if they are known.
        """
        count, n_factors = self.model.sizes[level], self.model.factor_counts[level]
        weights, loc, residuals = self._summarise(points, codes, count, level == 0 and self.missing)
        together = starts_together(self.parameters[f"loadings_{level + 1}"], self.rng)
        least = 0.01 if level else self.least
        loadings, noise, scores = factor_analyses(
            residuals, codes, (count, n_factors), least, self.rng, together=together
        )
        layer = Layer(weights, loc, loadings, noise)
        if level + 1 == len(self.model.sizes):
            return [layer]
        n_inner, inner = self.model.sizes[level + 1], np.zeros(len(points), int)
        for rows in [codes >= 0] if together else [codes == i for i in range(count)]:
            inner[rows] = (
                self._inner_clusters(scores[rows], n_inner) if given is None else given[rows]
            )
        if not together:
            register(scores, loadings, codes, inner, n_inner, self.rng)
        return [layer, *self._layers(scores, inner, level + 1)]

    def _inner_clusters(self, scores: Points, count: int) -> Codes:
        """Cluster factor scores in two ways, and keep the one with the higher likelihood."""
        if count == 1 or len(scores) <= count:
            return np.arange(len(scores)) % count
        tries = (self._cluster(kind, scores, count) for kind in (by_k_means, by_few_columns))
        return max((refine(scores, codes, count) for codes in tries), key=lambda pair: pair[0])[1]

    def with_all_rows_in(self, component: int) -> Values:
        """Return a start in which one component has all the rows, and the others none."""
        return self._start_from(np.full(len(self.points), component))

    def assign(self, values: Values) -> tuple[Codes, Float[np.ndarray, "component row"]]:
        """Return each row's likeliest path, and its best log density within each component."""
        paths = paths_of(layers_of(values, self.model.structure, self.encoding.center))
        form, rows = forms.exact_form(paths), (self.points * self.sd)[:, np.argsort(self.order)]
        scores = np.hstack([form.score(block.T)[0] for block in np.array_split(rows, 16)])
        return scores.argmax(0), scores.reshape(self.model.sizes[0], -1, len(rows)).max(1)

    def _reassigned(
        self, values: Values, scores: Float[np.ndarray, "component row"]
    ) -> list[Values]:
        """Return starts that move rows which EM would leave in the wrong component.

        With few rows to a column, each row pulls its component's covariance towards itself, and so
        stays there. These starts assign the rows under weaker correlations, or move one uncertain
        row to its second-best component.
        """
        covariance, ranked = values["covariance"], np.argsort(-scores, 0)
        identity = np.eye(covariance.shape[-1])
        weakened = (covariance * (share + (1 - share) * identity) for share in (0, 0.5, 0.8))
        partitions = [self.assign(values | {"covariance": each})[0] for each in weakened]
        first, second = np.take_along_axis(scores, ranked[:2], 0)
        for row in np.argsort(first - second)[:_MOVES]:
            partitions.append(np.where(np.arange(len(first)) == row, ranked[1], ranked[0]))
        return [self._start_from(codes) for codes in partitions]

    def neighbours(self, values: Values) -> list[Values]:
        """Dissolve one component and split another; restart the inner layers; or regroup paths."""
        count, (path, scores), moved = self.model.sizes[0], self.assign(values), []
        for pair in self.rng.permutation(count * (count - 1))[: _MOVES if count > 2 else 0]:
            spare, split = pair % count, (pair % count + 1 + pair // count) % count
            codes = np.where(np.arange(count)[:, None] == spare, -np.inf, scores).argmax(0)
            members = np.flatnonzero(codes == split)
            codes[members[self._cluster(by_k_means, self.robust_points[members], 2) == 1]] = spare
            moved.append(self._start_from(codes))
        codes, *inner = np.unravel_index(path, self.model.sizes)
        if self._has_matrices and count > 1 and len(codes) < _FEW_ROWS * values["loc"].size:
            moved += self._reassigned(values, scores)
        if not inner:
            return moved
        moved += [nearest(self.parameters, v) for v in reflected(values, _MOVES // 4, self.rng)]
        for i in range(_MOVES // 2):
            moved.append(self._start_from(codes, inner=inner[0] if i % 2 else None))
        # The clusters may have ended up in an inner layer, or be spread over several layers.
        others = [codes % count for codes in inner]
        others += regrouped(self.robust_points, path, self.model.sizes, _MOVES // 2, self.rng)
        return moved + [self._start_from(codes) for codes in others]
