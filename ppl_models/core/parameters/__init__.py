"""A model's parameters, each with its prior, its fixed entries and its scale-free coordinates."""

from ppl_models.core.parameters.base import (
    Parameter,
    Values,
    collapsed,
    conditioned,
    drawn_in_turn,
    log_prior,
    n_free,
    nearest,
)
from ppl_models.core.parameters.elementwise import Elementwise
from ppl_models.core.parameters.simplex import Simplex
from ppl_models.core.parameters.sites import sample_sites
from ppl_models.core.parameters.specification import Choices, Layout

__all__ = [
    "Choices",
    "Elementwise",
    "Layout",
    "Parameter",
    "Simplex",
    "Values",
    "collapsed",
    "conditioned",
    "drawn_in_turn",
    "log_prior",
    "n_free",
    "nearest",
    "sample_sites",
]
