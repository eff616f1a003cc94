"""Progress bars for terminals and notebooks."""

import sys
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

type Bar = tqdm


def progress_bar(show: bool | None, description: str, total: int | None = None) -> Bar:
    """A tqdm bar. With ``show=None`` it appears, after a second, where somebody is watching."""
    with warnings.catch_warnings():
        # Without ipywidgets tqdm draws a text bar, which is fine, and warns about it.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        disable=not (watched if show is None else show),
        delay=1 if show is None else 0,
        leave=bool(show),
    )
