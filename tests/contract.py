"""How a family joins the contract test: a list ``CASES`` in
``tests/<family>/contract_cases.py``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """A model and well-identified data for it.

    ``inputs`` gives further keywords that carry data, such as a response. ``options`` holds extra
    keywords per engine. ``em_is_map`` is false for an EM that climbs another objective than MAP's.
    ``compared`` limits the comparisons between engines to some parameters. A ``slow`` case is left
    out of the default run, and CI runs it only if it is also ``ci``.
    ``as_new`` renames the data's subjects, so that ``score`` integrates their effects out.
    """

    name: str
    model: object
    data: Callable
    inputs: Callable = dict
    options: dict = field(default_factory=dict)
    em_is_map: bool = True
    compared: tuple = ()
    slow: bool = False
    ci: bool = False
    as_new: Callable = lambda data: data
