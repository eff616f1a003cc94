"""What the library needs of NumPyro, and NumPyro does not make public."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike
from numpyro.primitives import Message, Messenger


def mask_of(masked: dist.MaskedDistribution) -> ArrayLike:
    """The mask that a distribution was given. Its public name ``mask`` is a method."""
    return masked._mask


def pytree_fields(cls: type[dist.Distribution]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a distribution's array attributes and of its static ones, each sorted.

    NumPyro's own order varies between processes, and with it any digest or compiled program.
    """
    arrays, static = cls.gather_pytree_data_fields(), cls.gather_pytree_aux_fields()
    return tuple(sorted(arrays)), tuple(sorted(static))


class ScanSubstitutions(Messenger):
    """Keeps, as ``values``, what the outermost ``substitute`` gives to the sites of a ``scan``."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Array] = {}

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            for kind, given in msg["kwargs"]["substitute_stack"][-1:]:
                self.values = given if kind == "substitute" and isinstance(given, dict) else {}


class ScanCall(NamedTuple):
    """The arguments of NumPyro's ``scan``.

    ``given`` names the sites to which a ``condition`` or ``substitute`` around it gives a value
    for every step at once.
    """

    body: Callable[[Any, Any], tuple[Any, Any]]
    init: Any
    xs: Any
    length: int
    reverse: bool
    history: int
    given: frozenset[str]


def replace_scan(msg: Message, run: Callable[[ScanCall], tuple[Any, Any]]) -> None:
    """If ``msg`` is that of a ``scan``, let ``run`` give its last carry and its stacked outputs."""
    from numpyro.contrib.control_flow.scan import scan_wrapper
    from numpyro.ops.pytree import PytreeTrace

    if msg["type"] != "control_flow" or msg["fn"] is not scan_wrapper:
        return
    body, init, xs, length, reverse = msg["args"]
    length = len(jax.tree.leaves(xs)[0]) if length is None else int(length)
    mappings = (data for _, data in msg["kwargs"]["substitute_stack"] if isinstance(data, dict))
    given = frozenset(name for data in mappings for name in data)
    call = ScanCall(body, init, xs, length, reverse, msg["kwargs"]["history"], given)

    def scan(*_: object, **__: object) -> object:
        carry, ys = run(call)
        return (length, None, carry), (PytreeTrace({}), ys)

    msg["fn"] = scan
