"""Run the benchmarks and print a Markdown table of ratios.

Each ``bench_*.py`` here has functions named ``bench_*``, which take a random generator and yield
`Row`s. The seed varies the shapes as well as the data.
"""

import argparse
import importlib
import os
import platform
import zlib
from pathlib import Path


def main():
    # Peers get OpenBLAS's best kernels, which these two would override. NumPy reads them on import.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    import jax
    import numpy as np

    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run the benchmarks whose names contain any of these"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print(
        f"Seed {options.seed}; {os.cpu_count()} cores, {platform.machine()}; JAX "
        f"{jax.__version__} on {jax.default_backend()}\n"
    )
    print("| Work | Ours | Peers (our ratio) | Target | Note |\n|---|---|---|---|---|")
    for path in sorted(Path(__file__).parent.glob("bench_*.py")):
        module = importlib.import_module(f"tests.benchmarks.{path.stem}")
        for name, benchmark in list(vars(module).items()):
            name = (
                f"{path.stem}.{name}".replace("bench_", "") if name.startswith("bench_") else None
            )
            if name and (not options.only or any(part in name for part in options.only)):
                for row in benchmark(
                    np.random.default_rng([options.seed, zlib.crc32(name.encode())])
                ):
                    print(f"| {' | '.join(row.cells())} |", flush=True)


if __name__ == "__main__":
    main()
