"""What every simulator returns."""

from typing import Any, NamedTuple

import pandas as pd


class Simulated(NamedTuple):
    """``truth`` is a fit with the true parameters, and ``states`` holds each row's hidden label."""

    data: Any
    truth: Any
    states: pd.Series
