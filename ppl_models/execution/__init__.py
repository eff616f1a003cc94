"""Where and how work runs: the JAX runtime, devices, threads, Dask and checkpoints."""
