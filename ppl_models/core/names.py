"""Text for labels and names, such that different ones never read alike."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from ppl_models.core.errors import plain


def texts(labels: Sequence[Hashable], *, quoted: bool = False) -> list[str]:
    """Each label as text. Where two would read alike, as 1 and "1" do, strings are quoted."""
    written = [str(label) for label in labels]
    if quoted or len(set(written)) < len(written):
        return [repr(plain(label)) for label in labels]
    return written


def distinct_names[Name: Hashable](
    names: Iterable[Name], spell: Callable[[Name], str] = str, taken: Iterable[str] = ()
) -> dict[Name, str]:
    """Each name's spelling, with underscores added until it is unlike the others and ``taken``.

    Names that are spelt as they stand have the first choice.
    """
    spellings, used = {name: spell(name) for name in names}, set(taken)
    for name in sorted(spellings, key=lambda name: spellings[name] != name):
        while spellings[name] in used:
            spellings[name] += "_"
        used.add(spellings[name])
    return spellings
