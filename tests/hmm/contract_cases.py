import numpy as np

import ppl_models as ppl
from tests.contract import Case
from tests.regression import planted


def panel():
    return ppl.datasets.simulate_panel(200, 20, seed=3).data


def two_kinds():
    chain = {"initial": [0.5, 0.5], "transition": [[0.7, 0.3], [0.3, 0.7]], "y_scale": 1}
    kinds = [ppl.HMM(2, "normal").with_params(**chain, y_loc=loc) for loc in ([0, 4], [9, 14])]
    return np.vstack([kind.simulate(np.zeros((120, 4)), seed=i) for i, kind in enumerate(kinds)])


STAYS = ppl.HMM(2, "normal", dwell="poisson", fixed={"initial": [0.5, 0.5]})
HAMILTON = ppl.HMM(2, ppl.Emission("normal", ar=1), initial="stationary")


def series(model, **values):
    return lambda: model.with_params(y_loc=[0, 4], y_scale=1, **values).simulate(length=1000)


CASES = [
    Case("hmm", ppl.datasets.simulate_panel(1, 1).truth.model, panel),
    Case("hmm_mixture", ppl.HMMMixture(2, 2, "normal"), two_kinds),
    Case("hmm_stays", STAYS, series(STAYS, dwell_rate=[2, 4]), slow=True),
    Case(
        "hmm_hamilton",
        HAMILTON,
        series(HAMILTON, transition=[[0.8, 0.2], [0.3, 0.7]], y_ar=[[0.5], [-0.2]]),
        slow=True,
    ),
    # Beside random terms, the approximate engines' scales differ from NUTS's: see formulas.md.
    Case(
        "hmm_smooths",
        planted.MODEL,
        lambda: planted.curves(0),
        compared=("y_loc_coef",),
        slow=True,
    ),
    Case(
        "hmm_random_slopes",
        ppl.HMM(1, {"y": ppl.Emission("normal", loc="(x | id)")}, sequence="id"),
        lambda: planted.slopes(0, 100, 4),
        compared=("y_loc_coef",),
        slow=True,
        as_new=lambda data: data.assign(id=data["id"] + 1000),
    ),
]
