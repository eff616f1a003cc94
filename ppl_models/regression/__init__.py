"""Formulas, their design matrices, and the coefficients that multiply them."""
