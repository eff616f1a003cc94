"""Size limits that all families share."""

# The most numbers that one simulation may hold: 1.6 GB of float64.
MAX_SIMULATED = 200_000_000
# A simulated token passes through several arrays before it is counted.
MAX_TOKENS = MAX_SIMULATED // 4
# The most that an engine's options may ask for.
MAX_OPTIONS = {"chains": 1000, "draws": 10_000_000, "n_starts": 1_000_000}
# The most numbers in a set of prior draws.
MAX_PRIOR_ENTRIES = 1_000_000_000
