"""Text for labels and names, such that different ones never read alike."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from ppl_models.core.errors import plain


def texts(labels: Sequence[Hashable], *, quoted: bool = False) -> list[str]:
    """Each label as text. Where two would read alike, as 1 and "1" do, strings are quoted."""
    written = [str(label) for label in labels]
    if quoted or len(set(written)) < len(written):
        return [repr(plain(label)) for label in labels]
    return written


def unused(name: str, taken: Collection[Hashable]) -> str:
    """``name``, with as many underscores after it as it takes to differ from those ``taken``."""
    while name in taken:
        name += "_"
    return name


def distinct_names[Name: Hashable](
    names: Iterable[Name], spell: Callable[[Name], str] = str, taken: Iterable[str] = ()
) -> dict[Name, str]:
    """Map each name to ``spell(name)``, with underscores added until all the results differ.

    None is among those ``taken``. In a clash, a name that ``spell`` leaves unchanged is kept.
    """
    spellings, used = {name: spell(name) for name in names}, set(taken)
    for name in sorted(spellings, key=lambda name: spellings[name] != name):
        spellings[name] = unused(spellings[name], used)
        used.add(spellings[name])
    return spellings
