"""What may be wrong with a fit, in plain words."""

import html
from typing import NamedTuple


class Finding(NamedTuple):
    """A problem with a fit, in one sentence, and its remedy.

    A ``serious`` one means that the fit should not be trusted.
    """

    code: str
    serious: bool
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


class Diagnosis(tuple[Finding, ...]):
    """The findings about a fit, serious ones first."""

    @property
    def trustworthy(self) -> bool:
        """Whether no finding is serious."""
        return not any(finding.serious for finding in self)

    @property
    def codes(self) -> list[str]:
        """Each finding's short name, such as ``"r_hat"``."""
        return [finding.code for finding in self]

    def _lines(self) -> list[str]:
        return [f"{'Warning' if finding.serious else 'Note'}: {finding}" for finding in self] or [
            "No problems found."
        ]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return "<ul>" + "".join(f"<li>{as_html(line)}</li>" for line in self._lines()) + "</ul>"


def as_html(text: object) -> str:
    """Escape text for a notebook. A dollar sign gets its own element, so MathJax ignores it."""
    return html.escape(str(text)).replace("$", "<span>$</span>")
