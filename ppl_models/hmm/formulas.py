"""What hidden Markov formulas add to plain ones: ``(1 | subject)`` and ``lag(column, steps)``."""

import functools
import re
from typing import NamedTuple

from ppl_models.core.errors import DataError
from ppl_models.regression.formulas import variables

_NAME = r"\s*(?:`([^`]+)`|([^\W\d][\w.]*))\s*"
_RANDOM_INTERCEPT = re.compile(rf"\+?\s*\(\s*1\s*\|{_NAME}\)")
_LAG = re.compile(rf"\blag\({_NAME}(?:,\s*([1-9]\d?)\s*)?\)")


class Formula(NamedTuple):
    """``plain`` reads each lag as a column, whose name maps in ``lags`` to its source and
    distance.
    """

    plain: str
    subject: str | None
    lags: dict[str, tuple[str, int]]

    @property
    def columns(self) -> list[str]:
        read = [self.lags[name][0] if name in self.lags else name for name in variables(self.plain)]
        return read + ([self.subject] if self.subject else [])


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    subjects = {quoted or bare for quoted, bare in _RANDOM_INTERCEPT.findall(text)}
    plain, lags = _RANDOM_INTERCEPT.sub("", text).strip() or "1", {}
    if len(subjects) > 1 or re.search(
        r"\((\s*1\s*\+)?[^()|`]*\|[^()]*\)\s*(\+|$)", _LAG.sub("x", plain)
    ):
        raise DataError(
            f"Cannot use the formula {text!r}: the only random effect allowed is one (1 | column)."
        )

    def as_column(match: re.Match[str]) -> str:
        source, steps = match[1] or match[2], int(match[3] or 1)
        name = f"lag({source})" if steps == 1 else f"lag({source}, {steps})"
        lags[name] = source, steps
        return f"`{name}`"

    plain = _LAG.sub(as_column, plain)
    variables(plain)
    return Formula(plain, next(iter(subjects), None), lags)


def parse(text: object) -> Formula:
    if not isinstance(text, str) or not text.strip():
        raise DataError(f"A formula is text such as 'age + group', not {text!r}.")
    return _parse(text)
