"""What hidden Markov formulas add to plain ones: ``(1 | subject)`` and ``lag(column, steps)``."""

import functools
import re
from typing import NamedTuple

from ppl_models.core.errors import DataError
from ppl_models.regression.quoting import QUOTED
from ppl_models.regression.syntax import variables

MAX_LAG = 1000

_NAME = r"\s*(?:`([^`]+)`|([^\W\d][\w.]*))\s*"
# Each pattern first passes over quoted text, in which these forms mean nothing.
_RANDOM_INTERCEPT = re.compile(rf"{QUOTED}|\+?\s*\(\s*1\s*\|{_NAME}\)")
_LAG = re.compile(rf"{QUOTED}|\blag\({_NAME}(?:,\s*(?:steps\s*=\s*)?([1-9]\d{{0,8}})\s*)?\)")
_OTHER_RANDOM_EFFECT = re.compile(r"(?<!\w)\([^()|]*\|[^()]*\)\s*(\+|$)")


class Formula(NamedTuple):
    """``plain`` reads each lag as a column, which ``lags`` maps to its source and distance."""

    plain: str
    subject: str | None
    lags: dict[str, tuple[str, int]]

    @property
    def columns(self) -> list[str]:
        read = [self.lags[name][0] if name in self.lags else name for name in variables(self.plain)]
        return read + ([self.subject] if self.subject else [])


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    subjects: set[str] = set()
    lags: dict[str, tuple[str, int]] = {}

    def without_intercept(match: re.Match[str]) -> str:
        if not (subject := match[1] or match[2]):
            return match[0]
        subjects.add(subject)
        return ""

    def as_column(match: re.Match[str]) -> str:
        if not (source := match[1] or match[2]):
            return match[0]
        steps = int(match[3] or 1)
        name = f"lag({source})" if steps == 1 else f"lag({source}, {steps})"
        lags[name] = source, steps
        return f"`{name}`"

    plain = _LAG.sub(as_column, _RANDOM_INTERCEPT.sub(without_intercept, text).strip() or "1")
    unquoted = re.sub(QUOTED, "x", plain)
    if re.search(r"\blag\(", unquoted) or any(steps > MAX_LAG for _, steps in lags.values()):
        raise DataError(
            f"Cannot use the formula {text!r}: write lag(column) or lag(column, steps), where "
            f"steps is a whole number from 1 to {MAX_LAG}. For the present row, name the column "
            "itself; to lag an expression, compute it as a column first."
        )
    if len(subjects) > 1 or _OTHER_RANDOM_EFFECT.search(unquoted):
        raise DataError(
            f"Cannot use the formula {text!r}: the only random effect allowed is one (1 | column)."
        )
    variables(plain)
    return Formula(plain, next(iter(subjects), None), lags)


def parse(text: object) -> Formula:
    if not isinstance(text, str) or not text.strip():
        raise DataError(f"A formula is text such as 'age + group', not {text!r}.")
    return _parse(text)
