"""NumPyro's ``scan`` for a hidden chain, arranged so that ``render_model`` draws its true graph.

NumPyro takes every site inside one ``scan`` to depend on every other. Enumeration needs them all
in one, but otherwise the states can come first, and each emission can have a ``scan`` of its own.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ppl_models.core.numpyro_internals import ScanSubstitutions


def markov_scan[Step](
    name: str,
    transition: Callable[[Array, Step], Array],
    emissions: Sequence[Callable[[Array, Step], None]],
    start: Int[Array, " sequence"],
    steps: Step,
) -> None:
    """At each step, draw ``state = transition(previous, step)`` and call ``emission(state, step)``.

    ``transition`` must have one sample site, the state, which is called ``name``.
    """
    from numpyro.contrib.control_flow import scan

    enumerated = False

    def advance(previous: Array, step: Step) -> tuple[Array, Array]:
        nonlocal enumerated
        state = transition(previous, step)
        # An enumerated state has a further axis, along which it takes every value.
        enumerated = state.ndim > start.ndim
        for emission in emissions if enumerated else ():
            emission(state, step)
        return state, state

    substituted = ScanSubstitutions()
    with substituted:
        _, states = scan(advance, start, steps)
    if not enumerated:
        # The same states as the scan's own, but not traced back to the chain's parameters.
        given = substituted.values.get(name)
        is_whole = given is not None and jnp.shape(given) == states.shape
        states = given if is_whole else states
        for emission in emissions:
            scan(lambda _, row: (None, emission(*row)), None, (states, steps))
