"""What every family shares: errors, input, formulas, parameters and the JAX runtime."""
