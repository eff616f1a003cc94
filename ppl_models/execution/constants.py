"""Keep the precision of the caller's NumPy arrays apart from the library's.

JAX converts each NumPy array that a function closes over in ``canonicalize_value``. That remembers
its result by the array's identity for as long as any trace holds the result, and does not remember
whether float64 was on. An array that was met in one precision is therefore handed back in that
precision to a trace in the other, which fails with "expected f32 but got f64" or loses digits.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from jax._src import dtypes


@contextmanager
def own_constants() -> Iterator[None]:
    """Show JAX a view in place of each NumPy array that this thread gives it.

    A view is a new object, so the caller's array neither reads nor leaves a remembered precision,
    however the traced code reaches it. Other threads are not affected. Hold `runtime.TRACING`, so
    that only one thread at a time replaces the function.
    """
    convert, thread = dtypes.canonicalize_value, threading.get_ident()
    # An array keeps one view, so that it stays one constant however often it is used. The array
    # is held too, so that no other takes its id.
    views: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def convert_view(value: object, /) -> object:
        if type(value) is np.ndarray and threading.get_ident() == thread:
            _, value = views.setdefault(id(value), (value, value.view()))
        return convert(value)

    dtypes.canonicalize_value = convert_view
    try:
        yield
    finally:
        dtypes.canonicalize_value = convert
