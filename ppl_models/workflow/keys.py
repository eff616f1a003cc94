"""``by=``: one model for each key, fitted as the key's rows would be alone."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values, collapsed
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.inference import engines
from ppl_models.inference.stacked import ProblemStack, StackedClimbs, climb_stack
from ppl_models.results import known
from ppl_models.results.bound import BoundModel
from ppl_models.results.fit import Fit
from ppl_models.results.keyed_storage import Deferred
from ppl_models.tables.keys import Key, key_names
from ppl_models.workflow.fits import KeyResult


class KeyedProblems(NamedTuple):
    """A model with each key's rows. ``by`` names the keys.

    ``bind(key)`` gives a key's bound model, or raises a `DataError`. ``stacks()`` gives any keys
    that the family can also hold in arrays; their data earns no error, warning or serious finding.
    """

    by: Key
    keys: Sequence[Hashable]
    bind: Callable[[Hashable], BoundModel]
    stacks: Callable[[], Iterable[tuple[Sequence[Hashable], ProblemStack]]] = tuple


def bind_each(model: Any, data: Any, by: Any, inputs: Mapping[str, Any]) -> KeyedProblems:
    """Split the data by key. Each key's rows are bound to the model only when asked for."""
    by, shares = model.split(data, by, **inputs)
    unread = [name for name in key_names(by) if name not in (model.columns or ())]

    def bind(key: Hashable) -> BoundModel:
        _, own, inputs = shares[key]
        if isinstance(own, pd.DataFrame):
            own = own.drop(columns=unread, errors="ignore")
        return model.bind(own, **inputs)

    return KeyedProblems(by, list(shares), bind)


def fit_each(
    model: Any,
    problems: KeyedProblems,
    method: str,
    seed: int | None,
    progress: bool | None,
    **options: Any,
) -> dict[Hashable, KeyResult]:
    """Each key's fit, or the `DataError` that it raises."""
    init = options.get("init")
    # Starting values name parameters; starts by key hold such mappings, or fits.
    by_key = isinstance(init, Mapping) and any(
        isinstance(one, Mapping | Fit) for one in init.values()
    )
    inits = init if by_key else dict.fromkeys(problems.keys, init)
    assert inits is not None
    results: dict[Hashable, KeyResult] = {}
    has_one_climb = init is not None and options.get("n_starts") in (None, 1)
    if method == "em" and has_one_climb and options.get("checkpoint") is None:
        with progress_bar(progress, "Finding modes") as bar:
            for keys, stack in problems.stacks():
                # Whatever is refused here is refused again below, for the key that it concerns.
                with suppress(DataError):
                    job = _StackedKeys(model, problems, keys, stack, seed)
                    results |= job.fit(inits, options, bar)
    jobs = {}
    for key in problems.keys:
        if key not in results:
            own = options | ({"init": inits.get(key)} if by_key else {})
            try:
                jobs[key] = model.configured(problems.bind(key), method, own), own
            except DataError as error:
                results[key] = error
    for key, outcome in (engines.run_each(jobs, method, seed, progress) if jobs else {}).items():
        results[key] = (
            outcome if isinstance(outcome, DataError) else model.fit_of(jobs[key][0], outcome)
        )
    return {key: results[key] for key in problems.keys}


class _StackedKeys(NamedTuple):
    """The ``keys`` whose problems make up one ``stack``."""

    model: Any
    problems: KeyedProblems
    keys: Sequence[Hashable]
    stack: ProblemStack
    seed: int | None

    def fit(
        self, inits: Mapping[Hashable, Any], options: Mapping[str, Any], bar: Bar
    ) -> dict[Hashable, KeyResult]:
        """Climb once from each key's given start, and return the fits of those that finish."""
        first = self.model.configured(self.problems.bind(self.keys[0]), "em", dict(options))
        engines.check_options(first, "em", options)
        engines.random_state(self.seed)
        starts = _complete_starts(first, [inits.get(key) for key in self.keys])
        if starts is None:
            return {}
        climbs = climb_stack(self.stack, starts, bar, options)
        converged, on_edge = climbs.states.converged, self._may_have_collapsed(climbs.states.best)
        fits: dict[Hashable, KeyResult] = {}
        for i in np.flatnonzero(climbs.finished).tolist():
            make = functools.partial(self._fit_at, climbs, i)
            is_in_doubt = converged[i] and on_edge[i]
            fits[self.keys[i]] = make() if is_in_doubt else Deferred(make, bool(converged[i]))
        return fits

    def _may_have_collapsed(self, values: Values) -> Bool[np.ndarray, " key"]:
        parameters, found = self.stack.parameters, np.zeros(len(self.keys), bool)
        for name in collapsed(parameters, values):
            found |= parameters[name].at_boundary(values[name]).reshape(len(found), -1).any(1)
        return found

    def _fit_at(self, climbs: StackedClimbs, position: int) -> Fit[Any]:
        problem = self.problems.bind(self.keys[position])
        outcome = engines.seeded(climbs.outcome(position, problem), self.seed)
        return self.model.fit_of(problem, outcome)


def _complete_starts(problem: BoundModel, inits: Sequence[object]) -> Values | None:
    """Users' starts as ``[key, ...]`` values, or None if one of them leaves a parameter out."""
    distinct = {id(init): init for init in inits}
    read = [known.read_start(problem, init) for init in distinct.values()]
    names = [name for name, p in problem.parameters.items() if p.size]
    if not all(name in start for start in read for name in names):
        return None
    which = pd.Index(distinct).get_indexer(list(map(id, inits)))
    return {
        name: np.array([start.get(name, p.fixed) for start in read])[which]
        for name, p in problem.parameters.items()
    }
