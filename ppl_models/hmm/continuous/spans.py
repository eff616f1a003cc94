"""The spans of time between successive rows, with all that a span's matrix depends on."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.parameters.base import Numbers
from ppl_models.regression.predictor import DesignRows
from ppl_models.tables.distinct import distinct_rows

# Up to this many different generators, it pays for the spans to share the powers of each.
_FEW_GENERATORS = 8


class Spans(NamedTuple):
    """Spans of time, each with the covariates of the row at which it begins.

    Attributes
    ----------
    is_watched
        Whether an entry into an exact state would have been recorded, had it come during the span.
    ends_in_exact
        Whether the row at which it ends is in an exact state.
    generator
        Which generator each span has, if there are only a few.
    """

    length: Float[Numbers, " span"]
    covariates: DesignRows | None
    is_watched: Bool[Numbers, " span"]
    ends_in_exact: Bool[Numbers, " span"]
    generator: Bool[Numbers, "span generator"] | None = None

    def take(self, chosen: Numbers) -> "Spans":
        return jax.tree.map(lambda part: part[chosen], self)

    def grouped(self, *, by_watching: bool) -> "Spans":
        """Fill ``generator`` in. With ``by_watching``, watched spans get their own generators."""
        keys = [self.is_watched & by_watching, *jax.tree.leaves(self.covariates)]
        examples, codes = distinct_rows(keys)
        if len(examples) > _FEW_GENERATORS:
            return self._replace(generator=None)
        # Powers of two, so that few shapes compile.
        room = 2 ** max(len(examples) - 1, 0).bit_length()
        return self._replace(generator=codes[:, None] == np.arange(room))

    @property
    def examples(self) -> "Spans":
        """A span for each generator."""
        return self if self.generator is None else self.take(self.generator.argmax(0))
