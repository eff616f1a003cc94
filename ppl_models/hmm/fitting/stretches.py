"""EM's pass over long sequences, with their stretches shared among the cores."""

from typing import Any, Self

from jax import Array

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.parts import Parts, added
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.fitting import em
from ppl_models.hmm.kernel import ChainFactors
from ppl_models.hmm.kernel.arithmetic import Logarithmic
from ppl_models.hmm.kernel.counts import counts_and_ends
from ppl_models.inference.em.step import Divided, EMStep, expected


def _expect_with_ends(values: Values, data: PreparedSequences) -> tuple[tuple[Tree, Array], Tree]:
    """`em.expect`, with the stretch's `lane_ends` beside its statistics."""
    ends: list[Any] = []

    def count(chain: ChainFactors) -> tuple[Array, tuple[Any, ...]]:
        log_likelihoods, counts, found = counts_and_ends(chain)
        ends.append(found)
        return log_likelihoods, counts

    statistics, by_row = em.expect(values, data, count)
    return (statistics, ends[0]), by_row


class InStretches(Divided):
    """A bound model's `stretches` as the parts. Where their seams disagree, the whole is read."""

    _bound: BoundSequences

    @classmethod
    def of(cls, bound: BoundSequences) -> Self:
        stretches = bound.stretches
        divided = cls(stretches[0].prepared, Parts(range(len(stretches))), len(stretches))
        divided._bound = bound
        return divided

    def expect(self, step: EMStep, values: Values, newton_steps: Numbers) -> tuple[Tree, Values]:
        at_values = self._bound.stretches_at(one_draw(values))
        assert at_values is not None
        parts = self.parts.derive(at_values.data, at_values.joins(Logarithmic))
        terms, counts = parts.step(expected, step._replace(expect=_expect_with_ends), values)
        statistics, ends = zip(*terms, strict=True)
        if not at_values.agree(ends):
            whole = Divided(self.head, Parts([self._bound.target.data]), 1)
            return whole.expect(step, values, newton_steps)
        divided = Divided(self.head, parts, self.size)
        return added(statistics), divided.regress(step, values, counts, newton_steps)
