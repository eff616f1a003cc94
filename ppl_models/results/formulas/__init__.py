"""What a fit says of its formulas: curves along a covariate, smooths, and subjects' effects."""
