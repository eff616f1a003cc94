"""The recursions of a semi-Markov chain, whose stays have lengths of any distribution.

A stay that began at row ``u`` and is ``d`` rows old at row ``t`` holds this share of its state's
probability::

    entered[u] * carried[u + 1] * ... * carried[t] * P(stay >= d)

``entered`` is the share of a state's predicted probability that is new at a row, and ``carried``
rescales the rest. Both are stored for every row, so a step adds up the recent ones, and no array
has an axis for the age of a stay. How far back it looks is decided as it goes. An old stay is left
out once it is below rounding error beside the younger stays of its state: they all meet the same
observations from then on, so it can never matter again.
"""

from ppl_models.hmm.kernel.stays.backward import smooth
from ppl_models.hmm.kernel.stays.forward import FilteredStays, filter_stays, forward
from ppl_models.hmm.kernel.stays.paths import draw_last_rows, trace_back
from ppl_models.hmm.kernel.stays.tallies import smooth_and_count

__all__ = [
    "FilteredStays",
    "draw_last_rows",
    "filter_stays",
    "forward",
    "smooth",
    "smooth_and_count",
    "trace_back",
]
