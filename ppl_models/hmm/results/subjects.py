"""Bind a fit to the data of a query, estimating the random intercepts of any new subjects."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw, take_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.encoding import with_subjects
from ppl_models.inference.marginal import Marginal
from ppl_models.results.fit import Fit


def _extended(
    draws: Values, bound: BoundSequences, effects: Callable[[str, int], np.ndarray]
) -> Values:
    """``draws`` with ``effects(name, first new subject)`` after each set of random intercepts."""
    extended = dict(draws)
    for name, p in bound.parameters.items():
        if draws[name].shape[1:] != p.shape:
            new = effects(name, draws[name].shape[1])
            extended[name] = np.concatenate(
                [draws[name], np.broadcast_to(new, (len(draws[name]), *new.shape))], 1
            )
    return extended


def with_new(
    problem: BoundSequences, data: Any, draws: Values, fill: Callable[[Any], np.ndarray]
) -> tuple[BoundSequences, Values]:
    """``problem`` on ``data``, with standardised effects ``fill(shape)`` for any new subjects."""
    bound, subject = problem.on(data), problem.model.subject
    if subject is None:
        return bound, draws
    bound = replace(bound, encoding=with_subjects(bound.encoding, bound.training_data[subject]))
    parameters = bound.parameters
    return bound, _extended(
        draws,
        bound,
        lambda name, first: (fill(parameters[name].shape) * parameters[name].varies)[first:],
    )


def adapt(
    fit: Fit[BoundSequences], data: Any, draws: Values
) -> tuple[BoundSequences, Values, float | None]:
    """The fit's problem on ``data``, and ``draws`` with each new subject's most probable effects.

    With new subjects, also the log-likelihood at the estimate with their effects integrated out.
    """
    if data is None:
        return fit.bound, draws, None
    bound, values = with_new(fit.bound, data, one_draw(fit.values), np.zeros)
    n_known = len(fit.bound.encoding.subjects)
    if len(bound.encoding.subjects) == n_known or bound.effect_positions is None:
        return bound, _extended(draws, bound, lambda name, first: values[name][0, first:]), None
    marginal = Marginal(bound.target, bound.effect_positions[n_known:])
    z = marginal.unconstrain(take_draws(values, 0))
    best = marginal.constrain(z)
    return (
        bound,
        _extended(draws, bound, lambda name, first: best[name][first:]),
        marginal.log_likelihood(z),
    )
