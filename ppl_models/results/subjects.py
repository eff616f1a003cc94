"""Bind a fit to the data of a query, estimating the random effects of any new subjects."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Int

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw, take_draws
from ppl_models.inference.marginal import Marginal
from ppl_models.observations.reading import subjects_in
from ppl_models.results.bound import BoundModel
from ppl_models.results.fit import Fit
from ppl_models.tables import columns
from ppl_models.tables.labels import positions_in


class WithSubjects(BoundModel):
    """A bound model whose formulas may give each subject effects of its own."""

    encoding: Any

    @property
    def subject_column(self) -> pd.Series:
        """Each row's subject."""
        raise NotImplementedError

    @property
    def effect_names(self) -> list[str]:
        return [name for predictor in self.model.predictors for name in predictor.effect_names]

    @cached_property
    def effect_positions(self) -> Int[np.ndarray, "subject effect"] | None:
        names, n_subjects = self.effect_names, len(self.encoding.subjects)
        positions = self.target.density.split(np.arange(self.target.size)) if names else {}
        parts = [positions[name].reshape(n_subjects, -1) for name in names if name in positions]
        return np.hstack(parts) if parts else None

    def with_own_subjects(self) -> Self:
        """Return a copy whose list of subjects ends with the new ones in its data."""
        known, found = self.encoding.subjects, subjects_in(self.subject_column)
        new = itertools.compress(found, positions_in(known, found) < 0)
        return replace(self, encoding=replace(self.encoding, subjects=(*known, *new)))  # type: ignore[type-var]


def codes_or_typical(
    frame: pd.DataFrame, name: Hashable, subjects: Sequence[Hashable]
) -> Int[np.ndarray, " row"]:
    """Return each row's position among ``subjects``, as the column ``name`` gives it.

    A subject that is unknown, or not given, gets the position after the last: a typical subject's.
    """
    codes = np.full(len(frame), -1)
    if columns.has(frame, name):
        codes = positions_in(subjects, columns.select(frame, [name])[name])
    return codes % (len(subjects) + 1)


def _extended(
    draws: Values, bound: WithSubjects, effects: Callable[[str, int], np.ndarray]
) -> Values:
    """Append new subjects' random effects, ``effects(name, n_known)``, to every draw."""
    extended = dict(draws)
    for name, p in bound.parameters.items():
        if draws[name].shape[1:] != p.shape:
            new = effects(name, draws[name].shape[1])
            extended[name] = np.concatenate(
                [draws[name], np.broadcast_to(new, (len(draws[name]), *new.shape))], 1
            )
    return extended


def with_new_subjects[Bound: WithSubjects](
    problem: Bound, data: Any, draws: Values, fill: Callable[[Any], np.ndarray]
) -> tuple[Bound, Values]:
    """``problem`` on ``data``, with standardised effects ``fill(shape)`` for any new subjects."""
    bound, subject = problem.on(data), problem.model.subject
    if subject is None:
        return bound, draws
    bound = bound.with_own_subjects()
    parameters = bound.parameters
    return bound, _extended(
        draws,
        bound,
        lambda name, first: (fill(parameters[name].shape) * parameters[name].varies)[first:],
    )


def adapt[Bound: WithSubjects](
    fit: Fit[Bound], data: Any, draws: Values
) -> tuple[Bound, Values, float | None]:
    """Bind the fit's model to ``data``, and estimate the effects of any new subjects.

    Returns the bound model; ``draws`` with each new subject's most probable effects; and, if there
    are new subjects, the log-likelihood at the estimate with their effects integrated out.
    """
    if data is None:
        return fit.bound, draws, None
    bound, values = with_new_subjects(fit.bound, data, one_draw(fit.values), np.zeros)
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


def score(fit: Fit[Any], data: Any) -> float:
    """The log-likelihood of ``data`` at the estimate, with new subjects' effects integrated out."""
    bound, values, integrated = adapt(fit, data, one_draw(fit.values))
    return float(bound.log_likelihoods(values)[0]) if integrated is None else integrated
