"""ArviZ's class of cross-validation results, which it does not export. This imports ArviZ."""

from arviz_stats.utils import ELPDDataLOO

from ppl_models.results.checks import STEP_AHEAD


class StepAheadELPD(ELPDDataLOO):
    """ArviZ's LOO result for the terms p(row | earlier rows), under a name of its own.

    It prints as ``elpd_step_ahead``, and ``az.compare`` refuses to rank it beside ``elpd_loo``.
    """

    _kind = STEP_AHEAD


def result_class(unit: str) -> type[ELPDDataLOO]:
    """The class of the result of leaving out one ``unit`` at a time."""
    return StepAheadELPD if unit == STEP_AHEAD else ELPDDataLOO
