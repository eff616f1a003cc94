"""Answers by listing every path, or by a plain recursion in log space. No code of ours is used."""

import itertools

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax


def log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(probabilities, float))


class Paths:
    """All paths of one sequence. ``log_transition`` is one matrix, or one per move."""

    def __init__(self, log_initial, log_transition, log_emission):
        self.n_steps, self.n_states = log_emission.shape
        moves = np.broadcast_to(log_transition, (self.n_steps - 1, self.n_states, self.n_states))
        self.paths = paths = np.array(
            list(itertools.product(range(self.n_states), repeat=self.n_steps))
        )
        steps = np.arange(self.n_steps)
        self.scores = (
            log_initial[paths[:, 0]]
            + moves[steps[:-1], paths[:, :-1], paths[:, 1:]].sum(1)
            + log_emission[steps, paths].sum(1)
        )
        self.log_likelihood = logsumexp(self.scores)
        self.viterbi = paths[self.scores.argmax()]

    @property
    def weights(self):
        return np.exp(self.scores - self.log_likelihood)

    @property
    def smoothed(self):
        return np.einsum("p,ptk->tk", self.weights, np.eye(self.n_states)[self.paths])

    @property
    def moves(self):
        visits = np.eye(self.n_states)[self.paths]
        return np.einsum("p,pti,ptj->tij", self.weights, visits[:, :-1], visits[:, 1:])


def forward(log_initial, log_transition, log_emission):
    """The log-likelihood of one sequence of any length."""
    message, total = log_initial + log_emission[0], 0.0
    for row in log_emission[1:]:
        total += (top := message.max())
        message = np.logaddexp.reduce((message - top)[:, None] + log_transition, 0) + row
    return total + logsumexp(message)


class Recursions:
    """The textbook's recursions for one sequence of any length, a row at a time."""

    def __init__(self, log_initial, log_transition, log_emission):
        self.factors, total = (log_initial, log_transition, log_emission), np.logaddexp.reduce
        past, future = np.zeros((2, *log_emission.shape))
        past[0], best = log_initial, log_initial + log_emission[0]
        for t in range(1, len(log_emission)):
            past[t] = total((past[t - 1] + log_emission[t - 1])[:, None] + log_transition, 0)
            past[t] -= past[t].max()
            future[-t - 1] = total(log_transition + log_emission[-t] + future[-t], 1)
            future[-t - 1] -= future[-t - 1].max()
            best = (best[:, None] + log_transition).max(0) + log_emission[t]
        self.log_likelihood, self.best_score = forward(*self.factors), best.max()
        self.smoothed = softmax(past + log_emission + future, 1)
        self.left_out = total(past + log_emission + future, 1) - total(past + future, 1)
        before, after = (past + log_emission)[:-1], (log_emission + future)[1:]
        pairs = before[:, :, None] + log_transition + after[:, None]
        self.moves = softmax(pairs, (1, 2)).sum(0)

    def score(self, path):
        initial, moves, emissions = self.factors
        steps = np.arange(len(path))
        return initial[path[0]] + moves[path[:-1], path[1:]].sum() + emissions[steps, path].sum()


def normal(y, loc, scale):
    y, scale = np.asarray(y, float)[:, None], np.asarray(scale, float)
    return np.nan_to_num(-(((y - loc) / scale) ** 2) / 2 - np.log(scale * np.sqrt(2 * np.pi)))


def factors_of(values, y):
    return (
        log(values["initial"]),
        log(values["transition"]),
        normal(y, values["y_loc"], values["y_scale"]),
    )


def paths_of(values, y):
    return Paths(*factors_of(values, y))


def recursions_of(values, y):
    return Recursions(*factors_of(values, y))


def random_values(rng, n_states, spread=1.5):
    return {
        "initial": rng.dirichlet(np.ones(n_states)),
        "transition": rng.dirichlet(np.ones(n_states), n_states),
        "y_loc": rng.normal(0, spread, n_states),
        "y_scale": rng.uniform(0.5, 2, n_states),
    }


def stay_lengths(mean, concentration, longest):
    """``[state, d - 1]``: log P(stay = d) and log P(stay >= d). Poisson without a concentration."""
    mean, count = np.asarray(mean, float)[:, None], np.arange(longest + 20_000)
    if concentration is None:
        exactly = stats.poisson.logpmf(count, mean)
    else:
        size = np.asarray(concentration, float)[:, None]
        exactly = stats.nbinom.logpmf(count, size, size / (size + mean))
    at_least = np.logaddexp.accumulate(exactly[:, ::-1], 1)[:, ::-1]
    return exactly[:, :longest], at_least[:, :longest]


class StayPaths(Paths):
    """All paths of a semi-Markov chain, whose last stay is censored."""

    def __init__(self, log_initial, log_transition, log_emission, lengths):
        n_steps, n_states = log_emission.shape
        moves = np.broadcast_to(log_transition, (n_steps - 1, n_states, n_states))
        super().__init__(log_initial, np.where(np.eye(n_states), 0, moves), log_emission)
        for i, path in enumerate(self.paths):
            *ended, last = [(state, len(list(run)) - 1) for state, run in itertools.groupby(path)]
            self.scores[i] += sum(lengths[0][stay] for stay in ended) + lengths[1][last]
        self.log_likelihood = logsumexp(self.scores)
        self.viterbi = self.paths[self.scores.argmax()]


def forward_over_stays(log_initial, log_transition, log_emission, lengths, total=logsumexp):
    """The log-likelihood of one sequence, with every stay of every length added up."""
    begun = np.zeros((0, len(log_initial)))
    entering = log_initial
    for row in log_emission:
        begun = np.vstack([entering, begun]) + row
        ending = total(begun + lengths[0].T[: len(begun)], axis=0)
        entering = total(ending[:, None] + log_transition, axis=0)
    return total(begun + lengths[1].T[: len(begun)])


class AutoregressivePaths(Paths):
    """All paths under Hamilton's autoregression. ``means`` are ``[step, state]``."""

    def __init__(self, log_initial, log_transition, y, means, ar, scale):
        super().__init__(log_initial, log_transition, np.zeros(means.shape))
        deviations, order = y - means[np.arange(len(y)), self.paths], ar.shape[1]
        for t in range(order, len(y)):
            state = self.paths[:, t]
            noise = deviations[:, t] - (ar[state] * deviations[:, t - order : t][:, ::-1]).sum(1)
            self.scores += np.nan_to_num(stats.norm.logpdf(noise, 0, scale[state]))
        self.log_likelihood = logsumexp(self.scores)
        self.viterbi = self.paths[self.scores.argmax()]
