"""Learn how smooth a model's smooths are, and free their coefficients from it for the samplers."""
