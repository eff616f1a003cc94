"""What every simulator returns."""

from typing import Any, NamedTuple

import pandas as pd


class Simulated(NamedTuple):
    """A simulated data set, with the truth that generated it.

    Attributes
    ----------
    data
        What the model's ``fit`` takes.
    truth : Fit
        A fit with the true parameters.
    states : Series
        Each row's hidden label.
    """

    data: Any
    truth: Any
    states: pd.Series
