"""The ``nuts`` engine: one chain's transitions, its metric, and the schedule of all the chains."""

from ppl_models.inference.nuts.engine import fit_nuts

__all__ = ["fit_nuts"]
