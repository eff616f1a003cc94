"""The finding that a continuous family was fitted to a discrete column."""

from collections.abc import Hashable, Mapping

from ppl_models.core.errors import listed
from ppl_models.results.findings import Finding


def of_discrete_columns(suited: Mapping[Hashable, str], where: str = "") -> list[Finding]:
    """Return a note for each family that would suit some columns better.

    ``suited`` maps each column with a continuous family to a better one, or to "" if there is none.
    ``where`` ends the remedy's sentence.
    """
    families = dict.fromkeys(family for family in suited.values() if family)
    findings = []
    for family in families:
        names = [name for name, own in suited.items() if own == family]
        findings.append(
            Finding(
                "discrete",
                False,
                f"{listed(names, 6)} {'takes' if len(names) == 1 else 'take'} only a few distinct "
                "values, which a continuous family describes poorly.",
                f"Use the {family} family{where}.",
            )
        )
    return findings
