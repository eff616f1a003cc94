"""Learn the sds of a model's smooths, and reparameterise their coefficients for the samplers."""
