"""Plant problems over every model, fit each with defaults, and report how far to trust the fits.

Each problem adds a JSON line to a file, and problems that are already there are not run again.
`report.py` defines the figures, and `models.py` lists the models.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.benchmarks.trust.lines import read, run
from tests.benchmarks.trust.report import judge, report
from tests.benchmarks.trust.scoring import Problem, solve

NUTS_SHARE = 0.15


def show(problem, nuts_share):
    line, planted = solve(problem, nuts_share), problem.plant()[1]
    print(line, judge(line), f"Truth: {planted.truth}", sep="\n\n")
    with warnings.catch_warnings(action="ignore"):
        fit = planted.model.fit(planted.data)
    print(fit, fit.diagnose(), sep="\n\n")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.trust", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--models", nargs="*", help="only those whose names contain any of these")
    parser.add_argument("--show", type=int, metavar="NUMBER", help="print one problem and its fit")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument(
        "--nuts",
        type=float,
        default=NUTS_SHARE,
        help="the share of the problems with true values that NUTS fits too (%(default)s)",
    )
    parser.add_argument("--lines", type=Path, help="the file; by default a new temporary one")
    parser.add_argument("--report", action="store_true", help="only report what the file holds")
    options = parser.parse_args(arguments)
    if options.show is not None:
        return show(Problem(options.seed, options.show), options.nuts)

    path = options.lines or Path(tempfile.mkdtemp()) / "trust.jsonl"
    print(f"Seed {options.seed}. To resume, pass --lines {path}\n", flush=True)
    problems = [Problem(options.seed, number) for number in range(options.problems)]
    problems = [p for p in problems if any(part in p.shape[0] for part in options.models or [""])]
    done, by_shape = read(path, problems), {}
    for problem in problems:
        if not (options.report or problem in done):
            by_shape.setdefault(problem.shape, []).append(problem)
    work = partial(run, path=path, nuts_share=options.nuts)
    if options.processes == 1:
        list(map(work, by_shape.values()))
    else:
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(work, by_shape.values()))
    lines = read(path, problems).values()
    print(report(lines) if lines else "No problem has been run.")


if __name__ == "__main__":
    main()
