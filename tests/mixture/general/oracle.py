"""A small model of mixed columns, and its likelihood row by row in SciPy."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import log_softmax, logsumexp

import ppl_models as ppl

EMISSIONS = {
    "a": "categorical",
    "b": "categorical",
    "n": ppl.Emission("poisson", rate="x"),
    "y": ppl.Emission("normal", loc="x"),
    "z": "normal",
}
VALUES = {
    "membership_coef": np.array([[0.3, -0.5, 0.2], [1.0, -0.4, -0.6]]),
    "a_probs": np.array([[0.2, 0.8], [0.6, 0.4], [0.9, 0.1]]),
    "b_probs": np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.1, 0.8, 0.1]]),
    "n_rate_coef": np.array([[0.0, 0.5], [1.0, -0.2], [0.5, 0.1]]),
    "y_loc_coef": np.array([[0.0, 1.0], [1.0, -1.0], [-1.0, 0.0]]),
    "y_scale": np.array([0.7, 1.0, 1.5]),
    "z_loc": np.array([-1.0, 0.0, 2.0]),
    "z_scale": np.array([1.0, 0.5, 2.0]),
}


def model(group=None, **options):
    return ppl.Mixture(3, EMISSIONS, "u", group, **options)


def frame(seed, n_rows=30):
    """Rows with repeats, missing cells, an empty row, ragged groups, weights and some labels."""
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.arange(n_rows) % 7 * (np.arange(n_rows) < n_rows - 4))
    rows = pd.DataFrame(
        {
            "a": rng.permutation(np.arange(n_rows) % 2),
            "b": rng.permutation(np.arange(n_rows) % 3),
            "n": rng.poisson(2, n_rows),
            "y": rng.normal(size=n_rows),
            "z": rng.normal(size=n_rows),
        }
    ).mask(rng.random((n_rows, 5)) < 0.2)
    rows.iloc[1] = np.nan
    rows = rows.assign(x=rng.normal(size=n_rows), u=rng.normal(size=7)[group], g=group)
    rows = pd.concat([rows, rows.head(5)], ignore_index=True)
    labels = (rows["g"] % 3).where((rows["g"] < 2) & (rng.random(len(rows)) < 0.5))
    return rows.assign(w=rng.choice([0.5, 1, 2, 3], len(rows)), label=labels)


def log_densities(values, rows):
    """``[row, component]``."""
    design = np.column_stack([np.ones(len(rows)), rows["x"]])
    column = {name: rows[name].to_numpy(float)[:, None] for name in EMISSIONS}
    terms = [
        stats.poisson.logpmf(column["n"], np.exp(design @ values["n_rate_coef"].T)),
        stats.norm.logpdf(column["y"], design @ values["y_loc_coef"].T, values["y_scale"]),
        stats.norm.logpdf(column["z"], values["z_loc"], values["z_scale"]),
    ]
    for name in "ab":
        chosen = np.log(values[f"{name}_probs"]).T[np.nan_to_num(column[name][:, 0]).astype(int)]
        terms.append(chosen + 0 * column[name])
    return np.nansum(terms, 0)


def log_prior(values, rows):
    return log_softmax(
        np.column_stack([np.ones(len(rows)), rows["u"]]) @ values["membership_coef"], 1
    )


def log_likelihood(values, rows, *, grouped):
    """With the weights ``w`` and the known ``label``s."""
    densities, prior, total = log_densities(values, rows), log_prior(values, rows), 0.0
    weights, labels = rows["w"].to_numpy(), rows["label"].to_numpy()
    units = rows.groupby("g").indices.values() if grouped else np.arange(len(rows))[:, None]
    for own in units:
        inside, outside = (weights[own], 1) if grouped else (np.ones(1), weights[own[0]])
        joint = prior[own[0]] + inside @ densities[own]
        known = labels[own][~np.isnan(labels[own])]
        total += outside * (joint[int(known[0])] if len(known) else logsumexp(joint))
    return total
