import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.contract import Case

CHAIN = {"initial": [0.5, 0.5], "transition": [[0.9, 0.1], [0.15, 0.85]]}


def case(name, emissions, **true):
    model = ppl.HMM(2, emissions, sequence="id")
    rows = pd.DataFrame(
        {"id": np.arange(3000) // 20, "x": np.random.default_rng(0).normal(size=3000)}
    )
    return Case(name, model, lambda: model.with_params(**CHAIN, **true).simulate(rows), slow=True)


CASES = [
    case(
        "emission_options",
        {
            "y": ppl.Emission("normal", loc="x", shared=["scale", "x"]),
            "step": ppl.Emission("gamma", mean="1", zero_inflated=True),
            "peaks": ppl.Emission("normal", components=2),
        },
        y_loc_coef=[[0, 0.5], [2, 0.5]],
        y_scale=1,
        step_mean_coef=[[0], [1]],
        step_sd=[0.5, 2],
        step_gate=[0.3, 0.15],
        peaks_loc=[[0, 5], [2, 8]],
        peaks_scale=0.8,
        peaks_weights=[[0.4, 0.6], [0.7, 0.3]],
    )
]
