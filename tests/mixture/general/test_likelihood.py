"""The kernel, its gradient, the EM step and the enumerated program, against independent sums."""

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.contrib.funsor import enum, log_density
from scipy.special import logsumexp, softmax

import ppl_models as ppl
from ppl_models.execution.mapping import one_draw
from ppl_models.tables.distinct import distinct_rows
from tests.mixture.general import oracle

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
by_unit = pytest.mark.parametrize("group", [None, "g"])


@by_unit
@hypothesis.given(seed=st.integers(0, 2**16))
@hypothesis.settings(max_examples=5)
def test_the_likelihood_with_weights_labels_and_missing_cells(group, seed):
    rows = oracle.frame(seed)
    bound = oracle.model(group, priors="flat").bind(rows, weights="w", labels="label")
    wanted = oracle.log_likelihood(oracle.VALUES, rows, grouped=group is not None)
    assert bound.log_likelihoods(one_draw(oracle.VALUES))[0] == pytest.approx(wanted, rel=1e-12)


def test_rows_get_their_own_probabilities_and_densities():
    rows = oracle.frame(0).rename(index=lambda i: f"row {i % 20}")
    known = oracle.model().with_params(**oracle.VALUES)
    joint = oracle.log_prior(oracle.VALUES, rows) + oracle.log_densities(oracle.VALUES, rows)
    found = known.predict_proba(rows)
    assert found.index.equals(rows.index)
    np.testing.assert_allclose(found, softmax(joint, 1), atol=1e-12)
    np.testing.assert_allclose(known.score_samples(rows), logsumexp(joint, 1), atol=1e-12)
    empty = np.exp(oracle.log_prior(oracle.VALUES, rows))[1]
    np.testing.assert_allclose(found.iloc[1], empty, atol=1e-12)


def test_a_group_has_one_component_and_scores_its_rows_in_turn():
    rows = oracle.frame(0)
    known = oracle.model("g").with_params(**oracle.VALUES)
    so_far = pd.DataFrame(oracle.log_densities(oracle.VALUES, rows)).groupby(rows["g"])
    prior = oracle.log_prior(oracle.VALUES, rows)
    np.testing.assert_allclose(
        known.predict_proba(rows), softmax(prior + so_far.transform("sum"), 1), atol=1e-12
    )
    np.testing.assert_allclose(
        known.score_samples(rows).groupby(rows["g"]).cumsum(),
        logsumexp(prior + so_far.cumsum(), 1),
        atol=1e-10,
    )


def test_bundled_items_give_textbook_em_and_patterns_are_counted_once():
    rng, names = np.random.default_rng(0), list("abcde")
    sizes = [2, 3, 2, 4, 12]
    codes = np.column_stack([rng.integers(-1, size, 9000) for size in sizes])
    probs = {f"{n}_probs": rng.dirichlet(np.ones(s), 2) for n, s in zip(names, sizes, strict=True)}
    model = ppl.Mixture(2, dict.fromkeys(names, "categorical"), priors="flat")
    rows = pd.DataFrame(codes, columns=names).mask(codes < 0)
    fit = model.fit(rows, init=probs | {"weights": [0.3, 0.7]}, max_iter=1, tol=0)

    prepared = fit.bound.prepared
    assert len(prepared.blocks.lookups) < len(names) and len(prepared.blocks.weights) > 1
    answered = codes[(codes >= 0).any(1)]
    assert np.count_nonzero(prepared.blocks.weights) == len(np.unique(answered, axis=0))
    indicators = [answered[:, [j]] == np.arange(size) for j, size in enumerate(sizes)]
    pairs = list(zip(indicators, probs.items(), strict=True))
    posterior = softmax(np.log([0.3, 0.7]) + sum(x @ np.log(p).T for x, (_, p) in pairs), 1)
    np.testing.assert_allclose(fit.values["weights"], posterior.mean(0), atol=1e-12)
    for x, (name, _) in pairs:
        counts = posterior.T @ x
        np.testing.assert_allclose(fit.values[name], counts / counts.sum(1)[:, None], atol=1e-12)


@hypothesis.given(seed=st.integers(0, 2**16), n_columns=st.integers(1, 90))
def test_distinct_rows_survive_any_number_of_columns(seed, n_columns):
    rng = np.random.default_rng(seed)
    table = rng.integers(4, size=(6, n_columns), dtype=np.int32)[rng.integers(6, size=20)]
    table[0, 0] += 4
    examples, codes = distinct_rows([table])
    np.testing.assert_array_equal(table[examples][codes], table)
    assert len(examples) == len(np.unique(table, axis=0))


@pytest.mark.slow
@pytest.mark.ci
@by_unit
def test_the_programs_agree_in_density_gradient_and_curvature(group, x64):
    model = oracle.model(group)
    data = model.prepare(oracle.frame(1), weights="w", labels="label")
    point, unravel = ravel_pytree(oracle.VALUES)
    direction = np.random.default_rng(0).standard_normal(len(point))

    def evaluate(program):
        def density(vector):
            values = unravel(vector)
            values |= {n: v / v.sum(1, keepdims=True) for n, v in values.items() if "probs" in n}
            return log_density(enum(handlers.seed(program, 0), -2), (data,), {}, values)[0]

        both = jax.jit(lambda at: jax.jvp(jax.value_and_grad(density), (at,), (direction,)))
        return ravel_pytree(both(point))[0]

    fast = evaluate(model.program)
    assert np.isfinite(fast).all()
    np.testing.assert_allclose(fast, evaluate(model.enumerated_program), rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@by_unit
def test_em_ends_where_the_independent_likelihood_is_level(group):
    rows = pd.concat([oracle.frame(seed).assign(g=lambda d: d.g + 7 * seed) for seed in range(12)])
    observed = rows[list(oracle.EMISSIONS)].notna()
    rows = oracle.model(group).with_params(**oracle.VALUES).simulate(rows, components=True)
    rows[list(observed)] = rows[list(observed)].where(observed.to_numpy())
    rows["label"] = rows["component_1"].where(rows["label"].notna().to_numpy())
    fit = oracle.model(group, priors="flat").fit(rows, weights="w", labels="label", tol=1e-13)

    def height(name, step):
        moved = fit.values[name] * (1 + step * np.linspace(1, 2, fit.values[name].shape[-1]))
        moved = moved / moved.sum(1, keepdims=True) if "probs" in name else moved
        return oracle.log_likelihood(fit.values | {name: moved}, rows, grouped=group is not None)

    assert fit.log_likelihood == pytest.approx(height("z_loc", 0), rel=1e-12)
    for name in fit.values:
        assert abs(height(name, 1e-5) - height(name, -1e-5)) / 2e-5 < 5e-3, name


@pytest.mark.slow
@by_unit
def test_minibatches_and_parts_add_up_to_the_whole(group, monkeypatch):
    rows = oracle.frame(2)
    bound = oracle.model(group).bind(rows, weights="w", labels="label")
    z = bound.target.unconstrain(oracle.VALUES)
    whole = bound.target.evaluate(z, jacobian=1)
    batches = bound.batches(3, np.random.default_rng(0))
    assert len({str(jax.tree.map(np.shape, jax.tree.leaves(data))) for data in batches}) == 1
    each = [bound.target.evaluate(z, jacobian=1, data=data) for data in batches]
    np.testing.assert_allclose(
        np.mean([own.gradient for own in each], 0), whole.gradient, atol=1e-9
    )

    small = ppl.execution.hardware.CPU._replace(part_entries=128)
    monkeypatch.setattr(ppl.execution.hardware, "CPU", small)
    divided = oracle.model(group).bind(rows, weights="w", labels="label")
    assert divided.em_data.size > 1
    assert divided.target.evaluate(z, jacobian=1).value == pytest.approx(whole.value, rel=1e-12)
