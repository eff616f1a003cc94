"""One test for each private interface of a dependency, so that an upgrade names what it broke.

`test_own_programs` has that of ``jax._src.dtypes.canonicalize_value``, and `test_runtime` those of
``xla_bridge.backends_are_initialized`` and ``partial_eval.trace_to_jaxpr``.
"""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.utils import ELPDDataLOO
from numpyro import handlers
from numpyro.contrib.control_flow import scan

from ppl_models.core.numpyro_internals import (
    ScanSubstitutions,
    mask_of,
    pytree_fields,
    replace_scan,
)
from ppl_models.core.parameters.priors import in_order
from ppl_models.execution import internals
from ppl_models.inference.nuts.kernel import Position, Tuning, no_u_turn
from ppl_models.results.checks import STEP_AHEAD
from ppl_models.results.elpd import result_class
from ppl_models.results.on_demand import lazy_variable


def test_numpyro_masked_distribution_keeps_its_mask():
    mask = np.array([True, False])
    masked = dist.Normal(np.zeros(2), validate_args=False).mask(mask)
    np.testing.assert_array_equal(mask_of(masked), mask)


def test_numpyro_scan_lists_its_substitute_stack():
    given, recorder = {"x": jax.numpy.arange(3.0)}, ScanSubstitutions()
    with handlers.substitute(data=given), recorder:
        scan(lambda *_: (None, numpyro.sample("x", dist.Normal())), None, None, length=3)
    assert recorder.values is given


def test_numpyro_scan_is_a_message_whose_function_a_handler_can_replace():
    class Replacing(numpyro.primitives.Messenger):
        def process_message(self, msg):
            replace_scan(msg, lambda call: (call.init, call[3:]))

    with Replacing(), handlers.condition(data={"x": 0}):
        assert scan(None, 7, np.zeros(3), history=2) == (7, (3, False, 2, {"x"}))


def test_numpyro_flattens_by_gather_pytree_data_fields():
    assert pytree_fields(dist.StudentT)[0] == ("_chi2", "df", "loc", "scale")
    assert jax.tree.leaves(in_order(dist.Gamma(2.0, 3.0, validate_args=False))) == [2, 3]


def test_numpyro_hmc_util_build_tree_takes_a_traced_depth(x64):
    start = Position(np.ones(2), np.float64(1), np.ones(2))

    def transition(depth):
        return no_u_turn(lambda w: (w**2).sum() / 2, start, 1e-3, depth, False, jax.random.key(0))

    end = jax.jit(transition)(3)
    assert (end.tree_depth, end.n_steps) == (3, 7)
    assert end.acceptance_rate == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(end.position.gradient, end.position.w)


def test_numpyro_hmc_util_dual_averaging_has_the_state_of_tuning(x64):
    tuning = jax.jit(Tuning.updated)(Tuning.from_guess(1.0), 0.11)
    # Hoffman and Gelman's first update, with t0 = 10 and gamma = 0.05.
    log_step = np.log(3) - 0.01 / 0.05
    np.testing.assert_allclose(tuning, [log_step, log_step, 0.01, 1, np.log(3)])


def test_xarray_core_indexing_reads_only_the_draws_that_are_asked_for():
    asked = []

    def compute(draws):
        asked.extend(draws.tolist())
        return np.outer(draws, [1, 10])

    variable = lazy_variable(compute, ("chain", "draw", "row"), (2, 3, 2), int)
    assert (variable[1, [0, 2], 1].values.tolist(), asked) == ([30, 50], [3, 5])
    assert pickle.loads(pickle.dumps(variable)).values[0, 1].tolist() == [1, 10]


def test_arviz_stats_elpd_data_is_named_by_its_kind():
    assert result_class("row") is ELPDDataLOO
    result = result_class(STEP_AHEAD)(
        elpd=0.0, se=1.0, p=1.0, n_samples=9, n_data_points=2, scale="log", warning=False, good_k=1
    )
    assert result.kind == STEP_AHEAD


def test_jax_lowering_has_kept_var_idx_and_const_args():
    lowered = jax.jit(lambda unread, x: -x).lower(1.0, 2.0)
    assert internals.arguments_read(lowered) == [1]
    constants = internals.constants(lowered)
    assert internals.with_constants(lowered.compile(), constants)(1.0, 2.0) == -2


def test_jax_enable_compilation_cache_is_a_context():
    with internals.without_jax_cache():
        assert not jax.config.jax_enable_compilation_cache


def test_jaxlib_topology_has_a_fingerprint():
    assert isinstance(internals.processor(jax.devices("cpu")[0]), int)
