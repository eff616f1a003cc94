"""What a model's formulas add to plain ones: ``(x | subject)`` and ``lag(column, steps)``."""

import functools
import re
from typing import NamedTuple

from ppl_models.core.errors import DataError
from ppl_models.regression import syntax
from ppl_models.regression.quoting import QUOTED
from ppl_models.regression.syntax import variables

MAX_LAG = 1000

_NAME = r"\s*(?:`([^`]+)`|([^\W\d][\w.]*))\s*"
# The pattern first passes over quoted text, in which a lag means nothing.
_LAG = re.compile(rf"{QUOTED}|\blag\({_NAME}(?:,\s*(?:steps\s*=\s*)?([1-9]\d{{0,8}})\s*)?\)")


class RandomTerms(NamedTuple):
    """The terms of a formula whose coefficients have an sd that is learnt.

    Each subject may have its own ``intercept``, and its own ``slopes`` on some of the terms, which
    are named as in `Design.sources`.
    """

    smooths: bool = False
    intercept: bool = False
    slopes: tuple[str, ...] = ()
    correlated: bool = False


NO_RANDOM_TERMS = RandomTerms()


class Formula(NamedTuple):
    """A model's formula, split into a plain one, its lags and its random terms.

    ``plain`` reads each lag as a column, which ``lags`` maps to its source and its number of steps.
    It has no ``(... | subject)`` terms, but has the fixed term of every random slope.
    """

    plain: str
    subject: str | None
    lags: dict[str, tuple[str, int]]
    random: RandomTerms

    @property
    def columns(self) -> list[str]:
        """The columns of the data that it reads."""
        read = [self.lags[name][0] if name in self.lags else name for name in variables(self.plain)]
        return read + ([self.subject] if self.subject else [])


class _Bar(NamedTuple):
    """``(terms | subject)``, or with two bars if the terms are not ``correlated``."""

    terms: str
    subject: str
    correlated: bool


def _summands(text: str) -> list[str]:
    """The text cut before every + and - that is outside brackets and quotes."""
    depth, cuts = 0, [0]
    for match in re.finditer(rf"{QUOTED}|[-+()\[\]{{}}]", text):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if match[0] in "+-" and not depth:
            cuts.append(match.start())
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def _bar(summand: str) -> _Bar | None:
    match = re.fullmatch(rf"\+?\s*\((.*?)(\|\|?){_NAME}\)\s*", summand.lstrip(), re.DOTALL)
    return match and _Bar(match[1], match[3] or match[4], match[2] == "|")


def _has_bar(plain: str) -> bool:
    """Whether a | is left outside the calls and braces, within which it means "or"."""
    is_code: list[bool] = []
    for match in re.finditer(r"\w?\(|[{|)}]", re.sub(QUOTED, "x", plain)):
        if match[0] == "|":
            if not any(is_code):
                return True
        elif match[0] in ")}":
            del is_code[-1:]
        else:
            is_code.append(match[0] != "(")
    return False


def _random_terms(bars: list[_Bar], plain: str) -> RandomTerms:
    parsed = [syntax.parse(bar.terms) for bar in bars]
    sources = [[syntax.source(term) for term in each.terms] for each in parsed]
    correlated = any(
        bar.correlated and len(own) > 1 for bar, own in zip(bars, sources, strict=True)
    )
    if any(each.smooths for each in parsed):
        raise DataError("a subject can have its own slopes, but not its own smooth.")
    if not all(sources) or (correlated and len(bars) > 1):
        raise DataError(
            "write a subject's effects as one term: (x + w | subject) if they may be correlated, "
            "or (x + w || subject) if not."
        )
    every = dict.fromkeys(name for own in sources for name in own)
    slopes = tuple(name for name in every if name != "1")
    return RandomTerms(bool(syntax.parse(plain).smooths), "1" in every, slopes, correlated)


def _mean_slopes(bar: _Bar) -> str:
    """The bar's terms as further summands of a formula, leaving its intercept as it is."""
    parts = (part.strip().removeprefix("+").strip() for part in _summands(bar.terms))
    kept = [part for part in parts if re.sub(r"\s", "", part) not in ("", "0", "1", "-1")]
    return f" + ({' + '.join(kept)})" if kept else ""


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    lags: dict[str, tuple[str, int]] = {}

    def as_column(match: re.Match[str]) -> str:
        if not (source := match[1] or match[2]):
            return match[0]
        steps = int(match[3] or 1)
        name = f"lag({source})" if steps == 1 else f"lag({source}, {steps})"
        lags[name] = source, steps
        return f"`{name}`"

    lagged = _LAG.sub(as_column, text)
    unquoted = re.sub(QUOTED, "x", lagged)
    if re.search(r"\blag\(", unquoted) or any(steps > MAX_LAG for _, steps in lags.values()):
        raise DataError(
            f"Cannot use the formula {text!r}: write lag(column) or lag(column, steps), where "
            f"steps is a whole number from 1 to {MAX_LAG}. For the present row, name the column "
            "itself; to lag an expression, compute it as a column first."
        )
    summands = _summands(lagged)
    bars = [bar for bar in map(_bar, summands) if bar]
    plain = "".join(part for part in summands if not _bar(part)).strip() or "1"
    plain += "".join(map(_mean_slopes, bars))
    if len({bar.subject for bar in bars}) > 1 or _has_bar(plain):
        raise DataError(
            f"Cannot use the formula {text!r}: random effects are added to the other terms as "
            "(1 | column) or (x | column), all for one column."
        )
    variables(plain)
    try:
        random = _random_terms(bars, plain)
    except DataError as error:
        raise DataError(f"Cannot use the formula {text!r}: {error}") from None
    return Formula(plain, bars[0].subject if bars else None, lags, random)


def parse(text: object) -> Formula:
    """Split a user's formula into its parts, and refuse one that is not allowed."""
    if not isinstance(text, str) or not text.strip():
        raise DataError(f"A formula is text such as 'age + group', not {text!r}.")
    return _parse(text)
