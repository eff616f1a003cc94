"""What is computed from a fit: states, forecasts, residuals, simulations, checks and plots."""
