"""Quoted text in formulas, and column names in backticks, which may hold any character."""

import re
from typing import NamedTuple

# Text in quotes, or a column's name in backticks.
QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)"""


class Masked(NamedTuple):
    """A formula with an identifier in place of each backticked name. ``names`` maps them back."""

    text: str
    names: dict[str, str]

    @classmethod
    def of(cls, formula: str, template: str) -> "Masked":
        """Each identifier is written into ``template``, as by `str.format`."""
        names: dict[str, str] = {}

        def mask(match: re.Match[str]) -> str:
            if not match[0].startswith("`"):
                return match[0]
            names[identifier := f"_backticked_{len(names)}_"] = match[0][1:-1]
            return template.format(identifier)

        return cls(re.sub(QUOTED, mask, formula), names)

    def restore(self, part: str) -> str:
        """A part of the text, with the names in place of their identifiers."""
        return re.sub(r"_backticked_\d+_", lambda match: self.names.get(match[0], match[0]), part)
