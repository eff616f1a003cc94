"""Size limits that all families share."""

# The most numbers that one simulation, or one set of draws, may hold: 1.6 GB of float64.
MAX_SIMULATED = 200_000_000
# A simulated token passes through several arrays before it is counted.
MAX_TOKENS = MAX_SIMULATED // 4
