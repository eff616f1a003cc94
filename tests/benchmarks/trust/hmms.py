"""Planted hidden Markov models: a chain of states, and channels that are drawn given them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import softmax

import ppl_models as ppl
from tests.benchmarks.trust.channels import random_curves
from tests.benchmarks.trust.factors import SIZES, Planted


class Chain(NamedTuple):
    """``moves`` is one matrix or one for each row. ``model`` still needs its emissions."""

    model: Callable[..., Any]
    initial: np.ndarray
    moves: np.ndarray
    truth: dict[str, np.ndarray]
    is_scored: bool = True


def _sticky(rng, shares):
    """A matrix with these stationary shares, whose visits last about 5 to 20 steps."""
    leaving = rng.uniform(0.08, 0.3)
    return (1 - leaving) * np.eye(len(shares)) + leaving * shares


def plain(rng, factors, count, frame):
    shares = factors.shares(rng, count)
    moves = _sticky(rng, shares)
    return Chain(partial(ppl.HMM, count), shares, moves, {"initial": shares, "transition": moves})


def stationary(rng, factors, count, frame):
    chain = plain(rng, factors, count, frame)
    model = partial(chain.model, initial="stationary")
    return chain._replace(model=model, truth={"transition": chain.moves})


def _logits(moves):
    return np.log(moves / moves.diagonal()[:, None])


def with_covariate(rng, factors, count, frame):
    chain = plain(rng, factors, count, frame)
    slopes = rng.normal(0, 0.7, (count, count)) * (1 - np.eye(count))
    moves = softmax(_logits(chain.moves) + slopes * frame["x"].to_numpy()[:, None, None], -1)
    coef = np.stack([_logits(chain.moves), slopes], 1)
    truth = {"initial": chain.initial, "transition_coef": coef}
    return Chain(partial(chain.model, transition="x"), chain.initial, moves, truth)


def with_random_intercepts(rng, factors, count, frame):
    chain, subjects = plain(rng, factors, count, frame), frame["id"].to_numpy()
    sd = rng.uniform(0.4, 1, (count, count)) * (1 - np.eye(count))
    z = rng.normal(size=(subjects.max() + 1, count, count)) * (sd > 0)
    moves = softmax(_logits(chain.moves) + sd * z, -1)[subjects]
    truth = {
        "initial": chain.initial,
        "transition_coef": _logits(chain.moves)[:, None],
        "transition_sd": sd,
        "transition_z": z,
    }
    return Chain(partial(chain.model, transition="(1 | id)"), chain.initial, moves, truth)


def with_cycle(rng, factors, count, frame):
    chain, formula = plain(rng, factors, count, frame), "s(t, period=24)"
    sd = rng.uniform(0.2, 1, (count, count)) * (1 - np.eye(count))
    basis, weights = random_curves(rng, formula, frame[frame["t"] < frame["t"].max()], sd)
    moves = softmax(_logits(chain.moves) + np.einsum("rb,ijb->rij", basis(frame), weights), -1)
    truth = {
        "initial": chain.initial,
        "transition_coef": np.concatenate([_logits(chain.moves)[:, None], weights.mT], 1),
        "transition_smooth_sd": sd[..., None],
    }
    return Chain(partial(chain.model, transition=formula), chain.initial, moves, truth)


def left_to_right(rng, factors, count, frame):
    """The model is told which moves are possible."""
    leaving = np.minimum(1.3 / (factors.shares(rng, count) * SIZES[factors.size][1]), 0.6)[:-1]
    moves, initial = np.diag([*(1 - leaving), 1]) + np.diag(leaving, 1), np.eye(count)[0]
    fixed = {"initial": initial, "transition": np.where(moves > 0, np.nan, 0)}
    truth = {"initial": initial, "transition": moves}
    return Chain(partial(ppl.HMM, count, fixed=fixed), initial, moves, truth)


def left_to_right_untold(rng, factors, count, frame):
    """True zeros are outside the weak prior's support, so only the emissions are scored."""
    chain = left_to_right(rng, factors, count, frame)
    return chain._replace(model=partial(ppl.HMM, count), is_scored=False)


def two_clusters(rng, factors, count, frame):
    own = [rng.dirichlet([10] * (count // 2)) for _ in range(2)]
    first = 0.2 if factors.imbalance == "rare" else 0.5
    initial = np.concatenate([first * own[0], (1 - first) * own[1]])
    moves = block_diag(*(_sticky(rng, shares) for shares in own))
    truth = {"initial": initial, "transition": moves}
    return Chain(partial(ppl.HMMMixture, 2, count // 2), initial, moves, truth)


def _walk(rng, chain, frame):
    """The states. A row's matrix drives the step that leaves it."""
    count, states = len(chain.initial), np.zeros(len(frame), int)
    moves = np.broadcast_to(chain.moves, (len(frame), count, count))
    for row, (step, uniform) in enumerate(zip(frame["t"], rng.random(len(frame)), strict=True)):
        chances = moves[row - 1, states[row - 1]] if step else chain.initial
        states[row] = (chances.cumsum()[:-1] < uniform).sum()
    return states


def hmm(count, *channels, chain=plain):
    def plant(rng, factors):
        ids, steps = np.divmod(np.arange(factors.n_rows), SIZES[factors.size][1])
        frame = pd.DataFrame({"id": ids, "t": steps, "x": rng.normal(size=len(ids))})
        hidden = chain(rng, factors, count, frame)
        states, emissions, truth = _walk(rng, hidden, frame), {}, {}
        for number, channel in enumerate(channels):
            emission, arguments, y = channel(rng, factors, states, count, frame)
            names = [f"y{number}{letter}" for letter in ("abc" if y.shape[1] > 1 else [""])]
            frame[names] = y
            emissions[tuple(names) if len(names) > 1 else names[0]] = emission
            truth |= {"_".join([*names, name]): value for name, value in arguments.items()}
        scored = [*truth, *(hidden.truth if hidden.is_scored else ())]
        return Planted(
            hidden.model(emissions, sequence="id", order="t"),
            frame,
            truth | hidden.truth,
            tuple(name for name in scored if not name.endswith("_z")),
        )

    return plant
