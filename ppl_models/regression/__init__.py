"""Formulas, their design matrices, linear predictors, and the probabilities of labels."""
