import ppl_models as ppl
from tests.contract import Case


def panel():
    return ppl.datasets.simulate_panel(200, 20, seed=3).data


CASES = [Case("hmm", ppl.datasets.simulate_panel(1, 1).truth.model, panel)]
