"""Samplers that draw the topic of every token, and the other parameters given those.

`intervals` runs the `blocked` sampler briefly, for the intervals of EM, MAP and SVI. `chains` runs
the `collapsed` sampler to convergence, for NUTS. Both move parameters on the `conditional` density.
"""

from ppl_models.topics.gibbs.chains import nuts_within_gibbs
from ppl_models.topics.gibbs.intervals import draws_about

__all__ = ["draws_about", "nuts_within_gibbs"]
