"""A user's own NumPyro program: its discrete sites summed out, and its labels aligned."""
