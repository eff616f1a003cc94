"""What the names in an emission's ``shared=`` mean for each of its arguments."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ppl_models.core.errors import require_known
from ppl_models.observations.emission import SharedName
from ppl_models.regression.shared import columns_of


def _is_random_effect(term: str) -> bool:
    return "|" in term


class Sharing(NamedTuple):
    """What the labels have in common of one argument: the whole, or some terms of its formula."""

    is_whole: bool
    terms: tuple[str, ...]

    @classmethod
    def of(
        cls, argument: str, shared: Sequence[SharedName], arguments: Collection[str]
    ) -> "Sharing":
        """Read ``shared=`` for one argument. A name among the ``arguments`` is never a term."""
        alone = (name for name in shared if isinstance(name, str) and name not in arguments)
        paired = (name[1] for name in shared if isinstance(name, tuple) and name[0] == argument)
        return cls(argument in shared, (*alone, *paired))

    @property
    def covers_effects(self) -> bool:
        """Whether the labels share the subjects' effects too."""
        return self.is_whole or any(map(_is_random_effect, self.terms))

    def among(self, columns: Sequence[str]) -> Bool[np.ndarray, " term"]:
        """Which columns of the argument's design it covers."""
        chosen = np.full(len(columns), self.is_whole)
        for term in self.terms:
            chosen |= columns_of(term, columns)
        return chosen


def require_terms(
    shared: Sequence[SharedName],
    arguments: Collection[str],
    columns: Mapping[str, Sequence[str]],
    with_effects: Collection[str],
) -> None:
    """Refuse a term that no formula has. ``columns`` are those of each argument's design."""
    for name in (name for name in shared if name not in arguments):
        owners, term = (name[:1], name[1]) if isinstance(name, tuple) else (tuple(columns), name)
        found = [column for owner in owners for column in columns[owner]]
        if _is_random_effect(term) and not set(owners).isdisjoint(with_effects):
            continue
        if not columns_of(term, found).any():
            require_known("argument or term in shared=:", term, dict.fromkeys([*arguments, *found]))
