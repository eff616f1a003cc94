"""The ``nuts`` engine: chains from every mode that matters, a brief warm-up, and aligned draws."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution import hardware
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.workers import in_background, results_of
from ppl_models.inference import laplace, turns
from ppl_models.inference.convergence import (
    ESS_PER_CHAIN,
    FEWEST_DRAWS,
    R_HAT_LIMIT,
    Mixing,
    mixing,
)
from ppl_models.inference.nuts.chain import STATS, Chain, Segment, precompile
from ppl_models.inference.nuts.kernel import MAX_TREE_DEPTH
from ppl_models.inference.nuts.metric import disagrees, refined
from ppl_models.inference.protocol import GaussianMode, Outcome, Problem, Report

# The iterations of a brief warm-up, of a trial of long steps, of a full warm-up, and of a second.
_BRIEF, _TRIAL, _FULL, _AGAIN = 100, 25, 700, 150
# The acceptance rates aimed at: after a brief warm-up, after a full one, and after divergences.
_ACCEPT_BRIEF, _ACCEPT_FULL, _ACCEPT_DIVERGED = 0.8, 0.9, 0.98
# The least acceptance rate at which long steps are kept. There they give about as many effective
# draws as short steps do, from under half as many gradients.
_ACCEPT_LONG = 0.75
# A run that nearly passes its checks is followed by at most _MOST_REMEDIES more. It has nearly
# passed only if its share of divergences is under _FEW_DIVERGENCES.
_MOST_REMEDIES, _FEW_DIVERGENCES = 4, 0.1


class _Sample(NamedTuple):
    """Each chain's draws, their aligned values, where their labels were, and how they mixed.

    The draws are thinned from ``n_runs`` times as many.
    """

    segments: list[Segment]
    values: Values
    orders: np.ndarray
    mixed: Mixing
    n_runs: int

    def stat(self, name: str) -> np.ndarray:
        return np.stack([segment.stat(name) for segment in self.segments])

    @property
    def is_well_mixed(self) -> bool:
        least = ESS_PER_CHAIN * len(self.segments)
        return bool(self.mixed.r_hat < R_HAT_LIMIT and self.mixed.ess >= least)


class _Sampler:
    """The chains, run in step so that those in one mode can share an estimate of the metric."""

    def __init__(self, chains: list[Chain], chain_modes: list[int], bar: Bar) -> None:
        self.chains, self.bar, self.n_iter = chains, bar, 0
        self.groups = [
            [i for i, number in enumerate(chain_modes) if number == mode]
            for mode in set(chain_modes)
        ]

    def run(self, n: int, target_accept: float | None) -> list[Segment]:
        self.n_iter += n
        self.bar.set_description(
            "Sampling" if target_accept is None else "Warming up", refresh=False
        )
        return Chain.run_all(self.chains, n, target_accept, self.bar)

    def try_long_steps(self) -> None:
        """Change to long steps, if a trial shows that enough of them are accepted."""
        self.extend(_TRIAL)
        trying = [chain.with_long_steps() for chain in self.chains]
        trials = Chain.run_all(trying, _TRIAL, None, self.bar)
        if np.mean([trial.stat("acceptance_rate") for trial in trials]) >= _ACCEPT_LONG:
            self.chains, self.n_iter = trying, self.n_iter + _TRIAL

    def extend(self, n: int) -> None:
        """Add ``n`` iterations of every chain to the progress bar's total."""
        self.bar.total += n * len(self.chains)

    def halve_steps(self) -> None:
        for chain in self.chains:
            chain.set_step_size(chain.step_size / 2)

    def disagrees(self, segments: list[Segment]) -> bool:
        return any(disagrees([segments[i] for i in group]) for group in self.groups)

    def update_metric(self, segments: list[Segment]) -> None:
        for group in self.groups:
            metric = refined(self.chains[group[0]].metric, [segments[i] for i in group])
            for i in group:
                self.chains[i].update_metric(metric)

    def adapt(self, segments: list[Segment], n: int, target_accept: float) -> None:
        """Spend ``n`` iterations on growing windows for the metric, then tune the step size."""
        windows = [n // 7, n // 4, 2 * n // 5] if n >= 200 else []
        self.update_metric([Segment(*(part[len(part) // 3 :] for part in s)) for s in segments])
        for window in windows:
            self.update_metric(self.run(window, min(target_accept, _ACCEPT_BRIEF)))
        self.run(n - sum(windows), target_accept)


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse any of the sampler's options that is out of its range."""
    for name, least in (("chains", 1), ("draws", 4), ("warmup", 0), ("max_tree_depth", 1)):
        if name in options:
            require_count(name, options[name], least)
    depth, accept = options.get("max_tree_depth", 1), options.get("target_accept")
    if depth > MAX_TREE_DEPTH or not (accept is None or 0 < accept < 1):
        raise DataError(
            "target_accept must lie between 0 and 1, and max_tree_depth be at most "
            f"{MAX_TREE_DEPTH}."
        )


def sample_stats(stats: Float[np.ndarray, "chain draw stat"]) -> dict[str, np.ndarray]:
    """Each of the `STATS` by name, in its own type."""
    kinds = {"n_steps": int, "tree_depth": int, "diverging": bool}
    return {name: stats[..., i].astype(kinds.get(name, float)) for i, name in enumerate(STATS)}


def fit_nuts(
    problem: Problem,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    chains: int = laplace.CHAINS,
    draws: int = laplace.DRAWS,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    n_starts: int | None = None,
    init: object = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Outcome:
    """Sample by NUTS. Unless ``warmup`` is given, it grows when the mode's curvature misleads."""
    laplace.require_proper(problem, "NUTS")
    check_options(
        {
            "chains": chains,
            "draws": draws,
            "warmup": warmup or 0,
            "target_accept": target_accept,
            "max_tree_depth": max_tree_depth,
        }
    )
    stand_in = turns.windowed(problem, np.zeros(problem.target.size))
    # Until the modes are known, neither are the coordinates of smooths, nor if chains go abreast.
    waits = smoothnesses(problem.parameters) or hardware.is_accelerator(hardware.THREAD.device)
    compiling = in_background(lambda: None if waits else precompile(stand_in))
    modes, pivot, climbs = laplace.find_modes(problem, rng, n_starts, init, progress, checkpoint)
    chain_modes = _chain_modes([mode.log_mass for mode in modes], chains)
    targets = [laplace.sampled_target(problem, mode) for mode in modes[:chains]]
    started = [
        Chain(targets[number], modes[number].gaussian, rng, max_tree_depth, checkpoint)
        for number in chain_modes
    ]
    results_of([compiling])

    def sample(earlier: _Sample | None = None) -> _Sample:
        segments, n_runs = sampler.run(draws, None), earlier.n_runs + 1 if earlier else 1
        if earlier:
            pairs = zip(earlier.segments, segments, strict=True)
            segments = [_thinned(*pair, n_runs) for pair in pairs]
        runs = zip(chain_modes, sampler.chains, segments, strict=True)
        z = np.stack([modes[number].own(chain.metric.position(s.w)) for number, chain, s in runs])
        values, orders = laplace.aligned_draws(problem, z, pivot)
        return _Sample(segments, values, orders, mixing(values), n_runs)

    n_planned = chains * ((_BRIEF if warmup is None else warmup) + draws)
    with progress_bar(progress, "Warming up", n_planned) as bar:
        sampler = _Sampler(started, chain_modes, bar)
        accept = _warm_up(sampler, [modes[number] for number in chain_modes], warmup, target_accept)
        was_brief, found = sampler.n_iter < _FULL, sample()
        diverged = found.stat("diverging").any()
        stuck = found.mixed.r_hat > 1.05 and draws >= FEWEST_DRAWS and len(modes) == 1 and was_brief
        if warmup is None and draws >= 30 and (stuck or (diverged and target_accept is None)):
            accept = target_accept or (_ACCEPT_DIVERGED if diverged else _ACCEPT_FULL)
            sampler.extend(_AGAIN + draws)
            sampler.adapt(found.segments, _AGAIN, accept)
            found = sample()
        if warmup is None and draws >= FEWEST_DRAWS:
            found = _remedied(sampler, found, sample, max_tree_depth, target_accept is None)

    stats = sample_stats(np.stack([segment.stats for segment in found.segments]))
    converged = found.is_well_mixed and not stats["diverging"].any() and len(modes) <= chains
    report = Report(
        "nuts",
        bool(converged),
        sampler.n_iter,
        stats["lp"].mean(0),
        options={
            "chains": chains,
            "draws": draws,
            "warmup": sampler.n_iter - draws * found.n_runs,
            "target_accept": accept,
            "max_tree_depth": max_tree_depth,
        },
        climbs=climbs,
        mode_scores=tuple(mode.log_mass for mode in modes),
        chain_modes=tuple(chain_modes),
        sample_stats=stats,
        relabelled=laplace.share_relabelled(found.orders),
        orders=found.orders,
    )
    return Outcome(laplace.mean_of(problem, found.values), found.values, report)


def _warm_up(
    sampler: _Sampler, modes: list[GaussianMode], warmup: int | None, target_accept: float | None
) -> float:
    """Tune the chains, which start in these ``modes``. Returns the acceptance rate aimed at."""
    first = _BRIEF if warmup is None or warmup >= 2 * _BRIEF else warmup
    rest, accept = _FULL if warmup is None else warmup - first, target_accept or _ACCEPT_BRIEF
    segments = sampler.run(first, accept) if first else []
    if not rest:
        return accept
    if not all(mode.gaussian.usable for mode in modes) or sampler.disagrees(segments):
        accept = target_accept or _ACCEPT_FULL
        sampler.extend(rest if warmup is None else 0)
        sampler.adapt(segments, rest, accept)
    elif warmup is not None:
        sampler.run(rest, accept)
    elif target_accept is None:
        sampler.try_long_steps()
    return accept


def _remedied(
    sampler: _Sampler,
    found: _Sample,
    sample: Callable[[_Sample | None], _Sample],
    max_tree_depth: int,
    may_shorten: bool,
) -> _Sample:
    """Sample again after a near miss: with shorter steps, or for longer."""
    for _ in range(_MOST_REMEDIES):
        divergent = found.stat("diverging").mean()
        is_cheap = found.stat("n_steps").mean() < 2**max_tree_depth / 8
        shortens = may_shorten and is_cheap and 0 < divergent < _FEW_DIVERGENCES
        # A chain that sticks in a narrow region raises R-hat too, but less than a mode does.
        if found.mixed.r_hat > (1.2 if shortens else 1.05):
            break
        if not shortens and (found.is_well_mixed or divergent):
            break
        sampler.extend(len(found.segments[0].w))
        if shortens:
            # A narrow region that the warm-up never visited needs shorter steps.
            sampler.halve_steps()
            found = sample(None)
        else:
            # A near miss is most often chance: run on, and thin the draws back.
            found = sample(found)
    return found


def _thinned(earlier: Segment, latest: Segment, n_runs: int) -> Segment:
    """Thin ``n_runs`` runs evenly to the length of one, keeping the mark of every divergence.

    ``earlier`` stands for all the runs but the ``latest``.
    """
    n = len(latest.w)
    both = Segment(*map(np.concatenate, zip(earlier, latest, strict=True)))
    times = np.arange(n) * n_runs
    is_earlier = times < n * (n_runs - 1)
    kept = np.where(is_earlier, times // (n_runs - 1), times - n * (n_runs - 2))
    thinned = Segment(*(part[kept] for part in both))
    thinned.stat("diverging")[:] = np.maximum.reduceat(both.stat("diverging"), kept)
    return thinned


def _chain_modes(log_masses: list[float], n_chains: int) -> list[int]:
    """The mode in which each chain starts: one in each, and the rest in proportion to mass."""
    masses = np.exp(np.array(log_masses) - log_masses[0])
    chain_modes = list(range(min(len(masses), n_chains)))
    while len(chain_modes) < n_chains:
        chain_modes.append(int(np.argmax(masses / (np.bincount(chain_modes) + 0.5))))
    return sorted(chain_modes)
