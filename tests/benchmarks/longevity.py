"""Fit, summarise and decode many differently shaped models in one process, and watch its size.

Run it as ``python -m tests.benchmarks.longevity``, on Linux. Each model compiles programs of its
own, so a thousand take about an hour. It fails unless mappings and memory level off in bounds.
"""

import argparse
import itertools
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import ppl_models as ppl
from ppl_models.execution import disk

MOST_MAPPINGS, MOST_MEGABYTES = 30_000, 3_000
# The growth over the last third of the run that still counts as level.
LEVEL = 1.1
BRIEFLY = {"n_starts": 1, "max_iter": 3}


def mixture(rng, n_components, n_columns, covariance):
    centres = rng.normal(0, 4, (n_components, n_columns))
    rows = rng.normal(centres[rng.integers(n_components, size=200)])
    return ppl.GaussianMixture(n_components, covariance).fit(rows, **BRIEFLY), "predict"


def hmm(rng, n_states, n_symbols):
    symbols = rng.permutation(np.arange(250) % n_symbols)
    return ppl.HMM(n_states, "categorical").fit(symbols, **BRIEFLY), "decode"


def channels(rng, n_states, families):
    states = np.arange(250) // 10 % n_states
    frame = pd.DataFrame(
        {
            f"y{i}": rng.poisson(1 + 3 * states) if family == "poisson" else rng.gamma(2 + states)
            for i, family in enumerate(families)
        }
    )
    model = ppl.HMM(n_states, dict(zip(frame, families, strict=True)))
    return model.fit(frame, **BRIEFLY), "decode"


def topics(rng, n_topics, n_words):
    return ppl.LDA(n_topics).fit(rng.poisson(1, (30, n_words)), **BRIEFLY), "transform"


def shapes(rng):
    """Over a thousand models, no two with parameters of the same shapes, by family in turn."""
    emissions = [
        families
        for count in (1, 2, 3)
        for families in itertools.product(("normal", "poisson", "gamma"), repeat=count)
    ]
    kinds = ("full", "tied", "diagonal", "spherical")
    families = [
        [(mixture, shape) for shape in itertools.product(range(1, 11), range(2, 11), kinds)],
        [(hmm, shape) for shape in itertools.product(range(2, 6), range(2, 66))]
        + [(channels, shape) for shape in itertools.product(range(2, 5), emissions)],
        [(topics, shape) for shape in itertools.product(range(2, 11), range(10, 50))],
    ]
    shuffled = [[family[i] for i in rng.permutation(len(family))] for family in families]
    return itertools.chain.from_iterable(zip(*shuffled, strict=False))


def size_of_process():
    """Its memory mappings, and its resident megabytes."""
    status = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    resident = next(int(line.split()[1]) for line in status if line.startswith("VmRSS"))
    return Path("/proc/self/maps").read_bytes().count(b"\n"), resident * 1024 // 10**6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=25, help="models between two reports")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ppl.FitWarning)

    rng, started, sizes = np.random.default_rng(options.seed), time.perf_counter(), []
    print("| Models | Mappings | Resident MB | Disk cache MB | Seconds |\n|---|---|---|---|---|")
    for count, (family, shape) in enumerate(itertools.islice(shapes(rng), options.models), 1):
        fit, decoder = family(rng, *shape)
        fit.summary()
        getattr(fit, decoder)()
        sizes.append(size_of_process())
        if count % options.every == 0:
            folder = disk.folder()
            cached = sum(path.stat().st_size for path in folder.iterdir()) if folder else 0
            cells = count, *sizes[-1], cached // 10**6, round(time.perf_counter() - started)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)

    peak, earlier = np.max(sizes, 0), np.max(sizes[: 2 * len(sizes) // 3], 0)
    met = (peak < (MOST_MAPPINGS, MOST_MEGABYTES)).all() and (peak <= LEVEL * earlier).all()
    print(
        f"\nAt most {peak[0]:,} mappings and {peak[1]:,} MB, against {earlier[0]:,} and "
        f"{earlier[1]:,} before the last third: {'met' if met else 'MISSED'}."
    )
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
