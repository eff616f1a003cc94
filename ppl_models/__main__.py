"""The main job: fit a covariate hidden Markov model to a simulated panel, by EM and by NUTS."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import ppl_models as ppl


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m ppl_models", description=__doc__)
    parser.add_argument(
        "--figure", type=Path, default=Path("decoded_states.png"), help="where to write the figure"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--device", choices=["cpu", "gpu"], help="where to fit; by default whichever is faster"
    )
    options, started = parser.parse_args(arguments), time.perf_counter()

    data, truth, states = ppl.datasets.simulate_panel(seed=options.seed)
    model = truth.model
    print(f"{len(data)} trials of {data['subject'].nunique()} simulated subjects\n\n{model}\n")
    fit = model.fit(data, seed=options.seed, device=options.device)
    print(f"EM: log-likelihood {fit.log_likelihood:.2f} after {fit.n_iter} iterations")
    posterior = model.fit(data, method="nuts", seed=options.seed, device=options.device)

    summary = posterior.summary().drop(columns=["mcse_mean", "mcse_sd", "ess_tail"])
    beside = pd.DataFrame({"true": truth.summary()["estimate"], "em": fit.summary()["estimate"]})
    table = beside.loc[summary.index].join(summary).round(3).astype({"ess_bulk": int})
    print(f"NUTS:\n{table.to_string()}\n\n{posterior.diagnose()}")
    print(f"Viterbi recovers {(posterior.decode() == states).mean():.1%} of the true states.")

    figure, axes = plt.subplots(3, figsize=(9.5, 5), sharex=True, layout="constrained")
    for subject, ax in enumerate(axes):
        posterior.plot_states(data, "rt", subject, truth=states, legend=not subject, ax=ax)
        ax.label_outer()
    figure.suptitle("Shading: state probabilities. Points: the Viterbi path, circled where wrong.")
    figure.savefig(options.figure, dpi=120)
    print(f"Wrote {options.figure} ({time.perf_counter() - started:.0f} s in all).")


if __name__ == "__main__":
    main()
