"""Every plot, for models of any number of labels whose names are long and awkward."""

from dataclasses import replace

import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.hmm.multistate import visits

AWKWARD = "$a_b <script> cost in $"


def long_names(kind, count):
    return [
        f"_{kind} {i} of the long study {AWKWARD}" if i < 2 else f"{kind} {i}, a rather long name"
        for i in range(count)
    ]


def hmm(count, method="em", **options):
    rng, (level, answer) = np.random.default_rng(0), long_names("column", 2)
    moved = rng.random(1200) < 0.15
    path = rng.integers(count, size=1201)[np.cumsum(moved)]
    symbols = np.array(long_names("symbol", 4))[(path + (rng.random(1200) < 0.3)) % 4]
    frame = pd.DataFrame(
        {
            "who": np.repeat(long_names("subject", 12), 100),
            level: 3 * path + rng.normal(size=1200),
            answer: symbols,
        }
    )
    frame = frame.assign(dose=rng.normal(size=1200), site=rng.choice(long_names("site", 3), 1200))
    states = long_names("state", count)
    model = ppl.HMM(
        states, {level: "normal", answer: "categorical"}, transition="dose + site", sequence="who"
    )
    fit = model.fit(
        frame, method, init={f"{level}_loc": 3.0 * np.arange(count), f"{level}_scale": 1}, **options
    )
    return {
        "states": lambda **ax: fit.plot_states(truth=np.array(states)[path], **ax),
        "symbols": lambda **ax: fit.plot_states(column=answer, **ax),
        "sequences": fit.plot_sequences,
        "trellis": fit.plot_trellis,
        "transitions": fit.plot_transitions,
        "occupancy": fit.plot_occupancy,
        "effects": fit.plot_effects,
        "curves": lambda **ax: fit.plot_curves(covariate="dose", **ax),
        "factor effects": lambda **ax: fit.plot_effects("site", **ax),
        "long run": lambda **ax: fit.plot_effects("dose", "stationary", **ax),
        "emissions": fit.plot_emissions,
        "symbol emissions": lambda **ax: fit.plot_emissions(column=answer, **ax),
        "residuals": fit.plot_residuals,
    }


def multistate(count):
    rng, states = np.random.default_rng(0), long_names("state", count)
    rates = rng.uniform(0.1, 0.6, (count, count)) / count * (np.arange(count) < count - 1)[:, None]
    keys = {"known": "seen", "exact": states[-1], "sequence": "id", "time": "years"}
    model = ppl.HMM(
        states, {}, **keys, fixed={"initial": np.eye(count)[0], "rate": np.where(rates, np.nan, 0)}
    )
    frame = model.with_params(rate=rates).simulate(visits(150, 8))
    fit = replace(model, transition={(states[0], states[1]): "arm"}).fit(frame, n_starts=1)
    return {
        "observed states": fit.plot_states,
        "timelines": fit.plot_sequences,
        "rates": fit.plot_transitions,
        "rate effects": fit.plot_effects,
        "five years on": lambda **ax: fit.plot_effects(time=5, **ax),
        "occupancy": fit.plot_occupancy,
    }


def _named_clusters(simulated, count):
    names = long_names("column", simulated.data.shape[1])
    frame = simulated.data.set_axis(names, axis=1).rename(index=lambda i: f"specimen number {i}")
    known = np.array(long_names("kind", count), object)[simulated.states]
    return frame, np.where(np.arange(len(known)) % 5, None, known)


def mixture(count):
    frame, known = _named_clusters(
        ppl.datasets.simulate_clusters(600, 2, count, separation=3), count
    )
    model = ppl.GaussianMixture(count, "spherical")
    fit, sampled = model.fit(frame, labels=known), model.fit(frame, "nuts", labels=known, draws=200)
    chosen = ppl.select(
        dict.fromkeys(long_names("model", count), model), frame, n_starts=1, labels=known
    )
    return {
        "clusters": sampled.plot_clusters,
        "one column": lambda **ax: fit.plot_clusters(columns=frame.columns[0], **ax),
        "uncertainty": fit.plot_uncertainty,
        "climbs": fit.plot_climbs,
        "engines": lambda **ax: sampled.plot_engines(fit, **ax),
        "alignment": sampled.plot_alignment,
        "selection": chosen.plot,
    }


def classes(count):
    simulated = ppl.datasets.simulate_classes(600, 2, count)
    rng, (first, second, level) = np.random.default_rng(0), long_names("column", 3)
    frame = simulated.data.rename(columns={"q1": first}).assign(
        **{
            second: rng.choice(long_names("symbol", 3), 600),
            level: simulated.states + simulated.data["age"] / 50 + rng.normal(size=600),
        }
    )
    emissions = {
        first: "categorical",
        second: "categorical",
        level: ppl.Emission("normal", loc="age"),
    }
    known = np.array(long_names("kind", count))[simulated.states]
    fit = ppl.Mixture(count, emissions, "age").fit(frame, labels=known, n_starts=1)
    return {
        "profiles": fit.plot_profiles,
        "membership": fit.plot_membership,
        "regressions": fit.plot_clusters,
        "answers": lambda **ax: fit.plot_clusters(columns=[level, second], **ax),
    }


def deep(count):
    frame, known = _named_clusters(ppl.datasets.simulate_deep_clusters(600, 6, (count, 2)), count)
    fit = ppl.DeepGaussianMixture((count, 2), (2, 1)).fit(frame, labels=known, n_starts=2, tol=1e-5)
    return {"components": fit.plot_clusters, "loadings": fit.plot_loadings, "flow": fit.plot_flow}


def topics(count, method="em"):
    corpus, y = ppl.datasets.simulate_corpus(n_topics=count, n_responses=2).data
    words = ["$a_b", "<script>", *(f"internationalisation{i}" for i in range(58))]
    y = y.set_axis(long_names("response", 2), axis=1)
    fit = ppl.SupervisedLDA(count).fit(ppl.Corpus(corpus.counts, words), method, y=y, n_starts=1)
    return {
        "top words": fit.plot_top_words,
        "prevalence": fit.plot_prevalence,
        "coefficients": fit.plot_coefficients,
        "predictions": fit.plot_predictions,
    }


FAMILIES = [hmm, multistate, mixture, classes, deep, topics]
