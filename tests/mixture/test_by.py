"""Mixtures get one model per key from the shared mechanism."""

import numpy as np
import pytest

import ppl_models as ppl


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("options", [{}, {"init": "kmeans", "weights": "count"}])
def test_by_equals_separate_fits(options):
    rows = ppl.datasets.simulate_clusters(600, 3).data
    frame = rows.assign(
        site=np.arange(600) % 2, **({"count": 1 + np.arange(600) % 3} if options else {})
    )
    fits = ppl.GaussianMixture(3).fit(frame, by="site", **options)
    for key, own in frame.groupby("site"):
        alone = ppl.GaussianMixture(3).fit(own.drop(columns="site"), **options)
        for name, value in alone.values.items():
            np.testing.assert_allclose(fits[key].values[name], value, atol=1e-6)
        assert fits.apply("predict", frame)[own.index].equals(alone.predict())
