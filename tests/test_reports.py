"""The options of ``summary``, and names that could be taken for one another."""

import dataclasses
import functools
import re

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_models as ppl
from ppl_models.core.parameters import Layout
from ppl_models.results import diagnostics, groups

Y = np.random.default_rng(0).normal(4 * (np.arange(200) // 10 % 2))


@functools.cache
def fitted(method):
    if method == "known":
        return fitted("em").model.with_params(**fitted("em").params)
    return ppl.HMM(["low", "high"], "normal").fit(Y, method, n_starts=1)


METHODS = ["known", "em", pytest.param("nuts", marks=pytest.mark.slow)]


@pytest.mark.parametrize("method", METHODS)
def test_a_summary_has_the_same_numbers_in_every_form(method):
    fit = fitted(method)
    wide = fit.summary()
    pd.testing.assert_frame_equal(fit.summary(fmt="long"), wide.T)
    moves = fit.summary(fmt="xarray")["transition"].sel(from_state="low", to_state="high")
    np.testing.assert_array_equal(
        moves.sel(summary=wide.columns), wide.loc["transition[low, high]"]
    )
    for options, rows in [
        ({"var_names": "y_", "filter_vars": "like"}, "^y_"),
        ({"var_names": ["~^y", "~init"], "filter_vars": "regex"}, "^transition"),
        ({"var_names": "~transition", "coords": {"state": "high"}}, r"\[high\]"),
        ({"group": "posterior", "sample_dims": ["chain", "draw"], "skipna": True}, ""),
    ]:
        pd.testing.assert_frame_equal(
            fit.summary(**options), wide.filter(regex=rows or ".", axis=0)
        )


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    "options",
    [
        {"kind": "stats_median", "ci_prob": 0.5},
        {"kind": "diagnostics", "round_to": 2},
        {"kind": "stats", "ci_kind": "hdi", "coords": {"chain": [1, 2], "draw": slice(0, 99)}},
    ],
)
def test_a_summary_is_that_of_arviz(method, options):
    fit = fitted(method)
    theirs = az.summary(fit.idata, "y_loc", **{"round_to": "none"} | options)
    if method == "em":  # whose sd is the standard error
        theirs = theirs.drop(columns="sd", errors="ignore")
    np.testing.assert_allclose(fit.summary("y_loc", **options)[theirs.columns], theirs)


def test_another_group_can_be_summarised():
    assert "y_loc" in fitted("em").summary(group="log_prior").index


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fmt": "tall"}, "'long'"),
        ({"kind": "most"}, "valid options for kind"),
        ({"ci_prob": 90}, "between 0 and 1"),
        ({"hdi_prob": 0.9}, "Did you mean 'ci_prob'"),
        ({"group": "prior"}, "Unknown group"),
        ({"coords": {"chain": [9]}}, "from 0 to 3"),
        ({"coords": {"state": [0]}}, "'low', 'high'"),
        ({"sample_dims": "draw"}, "must name both"),
        ({"var_names": "(", "filter_vars": "regex"}, "not a regular expression"),
        ({"var_names": "z", "filter_vars": "like"}, "selects none"),
    ],
)
def test_a_summary_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(ppl.DataError, match=message):
        fitted("em").summary(**options)


def test_entries_and_variables_never_read_alike():
    coords = {"a": (1, "1"), "b": ("x", "x, y"), "c": ("y, z", "z")}
    dims = {"a": ("a",), "chain": ("b", "c"), "chain_": (), "p/q": (), "p_per_q": (), "": ()}
    layout = Layout(dims, coords)
    assert layout.entries("a", np.ones(2, bool)) == ["a[1]", "a['1']"]
    assert len(set(layout.entries("chain", np.ones((2, 2), bool)))) == 4
    draws = {name: np.full((1, 1, *layout.shape(name)), i) for i, name in enumerate(dims)}
    posterior = groups.dataset(draws, layout, groups.SAMPLE_DIMS, groups.node_name)
    names = groups.node_names(layout)
    assert [posterior[names[name]].max() for name in dims] == list(range(len(dims)))
    assert (names["chain_"], names["p_per_q"]) == ("chain_", "p_per_q")


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ("row", "row_"),
        ("chain", "draw"),
        ("a/b", "a_per_b"),
        ("", 0),
        ("state", "subject"),
        ("v [m/s]", "."),
        (1, "1"),
    ],
    ids=repr,
)
def test_any_names_of_columns_keep_their_own_results(names, tmp_path):
    frame = pd.DataFrame(dict(zip(names, (Y, 100 + Y[::-1]), strict=True)))
    fit = ppl.HMM([1, "1"], dict.fromkeys(names, "normal")).fit(frame, "svi", n_starts=1)

    def levels(group):
        return sorted(round(float(value.mean()), -2) for value in group.data_vars.values())

    assert levels(fit.params) == levels(fit.idata["posterior"]) == [0] * 5 + [100]
    assert len(fit.idata["log_prior"].data_vars) == 6 and fit.summary().index.is_unique
    assert len(fit.plot_engines(var_names=list(fit.params)[2])) == 2
    for tree in (fit.posterior_predictive(), ppl.GaussianMixture(1).prior_predictive(frame)):
        assert levels(tree["observed_data"]) == [0, 100]
    assert levels(fit.posterior_predictive()["posterior_predictive"].isel(draw=[0])) == [0, 100]
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_equal(ppl.load(tmp_path / "fit.nc").draws, fit.draws)


@pytest.mark.slow
def test_any_names_of_sites_keep_their_own_results():
    names = ["a", "a_dim_0", "chain", "chain_", "p/q", "p_per_q"]

    def program():
        for i, name in enumerate(names):
            numpyro.sample(name, dist.Normal(i, 0.01).expand([2]))
        numpyro.sample("y/s", dist.Normal(), obs=np.zeros(3))

    fit = ppl.infer(program, method="map")
    for group in (fit.params, fit.idata["posterior"]):
        assert [round(float(value.mean())) for value in group.data_vars.values()] == [*range(6)]
    assert fit.idata["posterior_predictive"]["y_per_s"].shape == (4, 1000, 3)


def test_a_rare_switch_of_labels_does_not_read_as_none():
    fit = fitted("em")
    report = dataclasses.replace(fit.report, relabelled=1 / 4000)
    finding = next(diagnostics.of_estimate(fit.problem, fit.values, report))
    assert finding.message.startswith("Labels switched in 0.025% of the draws")


def test_a_low_effective_sample_size_is_set_beside_the_total_that_is_needed():
    rng, fit = np.random.default_rng(0), fitted("em")
    draws = {"a": rng.normal(size=(4, 100)).repeat(2, 1)[:, :100]}
    zeros = np.zeros((4, 100))
    stats = {"diverging": zeros, "tree_depth": zeros, "energy": rng.normal(size=(4, 100))}
    options = {"chains": 4, "max_tree_depth": 10}
    report = dataclasses.replace(fit.report, method="nuts", sample_stats=stats, options=options)
    findings = diagnostics.of_run(fit.problem, fit.values, draws, report)
    (message,) = (finding.message for finding in findings if finding.code == "ess")
    size, needed = re.search(r"is (\d+) for 'a' over all chains.* at least (\d+)", message).groups()
    assert 100 < int(size) < int(needed) == 400
