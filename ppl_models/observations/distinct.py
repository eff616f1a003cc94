"""A channel's distinct rows, so that its density is computed once for each."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Int

from ppl_models.core.arrays import padded
from ppl_models.observations.channel import ChannelRows
from ppl_models.tables.distinct import distinct_rows

# Rounds up the length of a table. The coarser it is, the more data sets share compiled code.
type Room = Callable[[int], int]


def distinct_table(
    table: ChannelRows, at_least: int, room: Room = int
) -> tuple[ChannelRows, Int[np.ndarray, " row"], int]:
    """The distinct rows, followed by at least one that is missing.

    Also returns each row's place among them, and the place of the first that is missing.
    """
    examples, codes = distinct_rows(jax.tree.leaves(table[:4]))
    at_least, distinct = room(max(at_least, len(examples) + 1)), table.take(examples)
    given, designs, subject = jax.tree.map(
        lambda part: padded(np.nan_to_num(part), at_least), distinct[1:4]
    )
    y = padded(distinct.y, at_least, np.nan)
    whole = distinct._replace(y=y, given=given, designs=designs, subject=subject)
    return whole, codes, len(examples)
