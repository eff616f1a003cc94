"""The answers that are stored beside each file in ``fixtures/format_1``."""

import numpy as np


def answers(fit):
    """What a fit says about its training data, as plain arrays."""
    found = {f"params {name}": value.values for name, value in fit.params.items()}
    found["score"] = fit.score()
    if hasattr(fit, "decode"):
        found["decode"] = fit.decode().to_numpy()
        found["state_probabilities"] = fit.state_probabilities().to_numpy()
    elif hasattr(fit, "predict_proba"):
        found["predict_proba"] = fit.predict_proba().to_numpy()
    else:
        found["transform"] = fit.transform().to_numpy()
    if fit.draws is not None:
        found |= {f"draws {name}": value for name, value in fit.draws.items()}
    return {name: np.asarray(value, float).tolist() for name, value in found.items()}
