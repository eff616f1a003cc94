"""Simulated hidden Markov sequences."""

import numpy as np
import pandas as pd

from ppl_models.core.errors import require_count, require_room
from ppl_models.core.limits import MAX_SIMULATED
from ppl_models.datasets.simulated import Simulated
from ppl_models.hmm.fit import HMMFit
from ppl_models.hmm.model import HMM


def _from_hmm(truth: HMMFit, frame: pd.DataFrame, seed: int) -> Simulated:
    data = truth.simulate(frame, seed=seed, states=True)
    return Simulated(data, truth, data.pop("hidden_state"))


def simulate_panel(n_subjects: int = 40, n_trials: int = 60, *, seed: int = 0) -> Simulated:
    """Simulate an experiment in which people guess or think, and rewards make them think.

    The columns are ``subject``, ``trial``, ``reward`` (0 to 1), ``rt`` (the reaction time in log
    milliseconds) and ``answer`` (right or wrong).

    Parameters
    ----------
    n_subjects, n_trials : int
        The number of sequences, and the length of each.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.datasets.simulate_panel(n_subjects=2, n_trials=5).data.shape
    (10, 5)
    """
    for name, count in (("n_subjects", n_subjects), ("n_trials", n_trials)):
        require_count(name, count)
    require_room("Rows x columns", 5.0 * n_subjects * n_trials, MAX_SIMULATED, "Simulate in parts.")
    subject, trial = np.divmod(np.arange(n_subjects * n_trials), n_trials)
    phase = np.random.default_rng(seed).uniform(0, 2 * np.pi, n_subjects)
    reward = (0.5 + 0.5 * np.sin(trial / 6 + phase[subject])).round(1)
    model = HMM(
        ["guessing", "thinking"],
        {"rt": "normal", "answer": "categorical"},
        transition="reward",
        sequence="subject",
        order="trial",
    )
    truth = model.with_params(
        initial=[0.4, 0.6],
        transition_coef=[[[0, -3.0], [0, 2.5]], [[-1.0, 0], [-2.5, 0]]],
        rt_loc=[5.5, 6.4],
        rt_scale=[0.25, 0.35],
        answer_probs=pd.DataFrame([[0.5, 0.5], [0.9, 0.1]], columns=["right", "wrong"]),
    )
    return _from_hmm(
        truth, pd.DataFrame({"subject": subject, "trial": trial, "reward": reward}), seed
    )


def simulate_casino(n_rolls: int = 300, *, seed: int = 0) -> Simulated:
    """Simulate the dishonest casino, which at times swaps a fair die for one that favours sixes.

    Parameters
    ----------
    n_rolls : int
        The length of the one sequence.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.datasets.simulate_casino(100).data.columns.tolist()
    ['roll']
    """
    require_count("n_rolls", n_rolls)
    require_room("The number of rolls", n_rolls, MAX_SIMULATED, "Simulate in parts.")
    truth = HMM(["fair", "loaded"], {"roll": "categorical"}).with_params(
        initial=[0.5, 0.5],
        transition=[[0.95, 0.05], [0.1, 0.9]],
        roll_probs=pd.DataFrame([[1 / 6] * 6, [0.1] * 5 + [0.5]], columns=range(1, 7)),
    )
    return _from_hmm(truth, pd.DataFrame(index=range(n_rolls)), seed)
