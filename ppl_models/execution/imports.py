"""Finish importing JAX and NumPyro, which ArviZ leaves in ``sys.modules`` as lazy stand-ins.

Importing a submodule of a stand-in runs that submodule twice, and the second copy lacks its own
submodules as attributes. The package imports this file before any other.
"""

import importlib
import sys


def _complete(package: str) -> None:
    """Load the package, and set the submodules as attributes where a second copy lacks them."""
    # Reading any attribute makes a stand-in load.
    _ = importlib.import_module(package).__version__
    for name, module in list(sys.modules.items()):
        parent, _, child = name.rpartition(".")
        if parent.startswith(f"{package}.") and parent.count(".") == 1 and parent in sys.modules:
            vars(sys.modules[parent]).setdefault(child, module)


_complete("jax")
_complete("numpyro")
