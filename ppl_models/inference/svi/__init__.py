"""The ``svi`` engine: Gaussian guides, and their optimisation from the Laplace approximation."""

from ppl_models.inference.svi.engine import K_HAT_LIMIT, fit_svi

__all__ = ["K_HAT_LIMIT", "fit_svi"]
