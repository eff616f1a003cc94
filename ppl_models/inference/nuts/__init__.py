"""The ``nuts`` engine: one chain's transitions, its metric, and the schedule of all the chains."""

from ppl_models.inference.nuts.engine import check_options, fit_nuts, sample_stats

__all__ = ["check_options", "fit_nuts", "sample_stats"]
