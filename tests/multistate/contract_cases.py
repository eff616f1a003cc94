import functools

import ppl_models as ppl
from tests.contract import Case
from tests.hmm import multistate

MODEL = ppl.HMM(
    multistate.STATES,
    {},
    known="seen",
    exact="dead",
    sequence="id",
    time="years",
    fixed={"initial": [0.5, 0.5, 0], "rate": multistate.ILLNESS_DEATH},
)


@functools.cache
def study():
    truth = MODEL.with_params(rate=[[0, 0.4, 0.2], [0.4, 0, 0.3], [0, 0, 0]])
    return truth.simulate(multistate.visits(1000, 4).round(1))


CASES = [Case("hmm_continuous_time", MODEL, study, slow=True)]
